# tools/package rpm fills in the version, and gives this the tarball of the one binary.

# Its files go in as they are, in a form that RHEL 8's rpm can read.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w9.gzdio
%global _rpmformat 4
# shunt.pc is of no use to most hosts.
%global __requires_exclude ^/usr/bin/pkg-config$

Name:           shunt
Version:        @VERSION@
Release:        1
Summary:        Run unmodified socket programs over RDMA and shared memory
License:        Unspecified
Source0:        %{name}-%{version}-linux-%{_arch}.tar.gz
ExclusiveArch:  x86_64 aarch64

# These are loaded on first need, so rpmbuild does not see them.
Requires:       libconfig
Recommends:     libibverbs
Recommends:     libpcap
Recommends:     librdmacm
Recommends:     libsodium

%description
Shunt is a preloaded library that moves a program's socket traffic onto shared
memory when its peer is on the same host, and onto RDMA when it is on another.
Both ends must run Shunt. With any other peer the traffic stays on the kernel.

%install
mkdir -p %{buildroot}/usr
tar -C %{buildroot}/usr --strip-components=1 -xf %{SOURCE0}

%files
/usr/bin/shunt
/usr/lib64/libshunt.so
/usr/include/shunt.h
/usr/share/bash-completion/completions/shunt
/usr/share/pkgconfig/shunt.pc
/usr/share/shunt/
%doc /usr/share/doc/shunt/
%doc /usr/share/man/man?/shunt*
