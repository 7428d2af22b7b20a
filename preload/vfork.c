/*
 * vfork returns twice on one stack, and the child overwrites whatever frame the parent would return
 * through. So the wrapper keeps its return address in the thread's own storage.
 */
#include "wrap.h"

#include "process/vfork.h"

/* NULL unless a vfork is under way. */
static THREAD_LOCAL void *caller;

/* Each of these comes back in two registers. */
struct departure {
	any_function real_call;
	uintptr_t comes_back; /* a vfork within another returns straight to its caller */
};

struct arrival {
	intptr_t pid;
	void *caller;
};

__attribute__((used)) static struct departure before_vfork(void *return_address)
{
	const bool is_outermost = !caller;

	if (is_outermost)
		caller = return_address;
	KEEPING_ERRNO(vfork_prepare());
	return (struct departure){ real_get(REAL_vfork), is_outermost };
}

__attribute__((used)) static struct arrival after_vfork(pid_t pid)
{
	const struct arrival arrival = { pid, caller };

	if (pid) {
		caller = NULL;
		KEEPING_ERRNO(vfork_finish());
	}
	return arrival;
}

/* The child leaves by a jump, as it does in libc, since a shadow stack is the parent's to pop. */
__asm__(".pushsection .text\n.globl vfork\n.type vfork, %function\n.p2align 4\nvfork:\n"
#if defined(__x86_64__)
	"endbr64\n"
	"mov (%rsp), %rdi\n"
	"push %rdi\n"
	"call before_vfork\n"
	"pop %rcx\n"
	"test %rdx, %rdx\n"
	"jnz 1f\n"
	"jmp *%rax\n"
	"1: pop %rcx\n"
	"call *%rax\n"
	"endbr64\n"
	"mov %eax, %edi\n"
	"call after_vfork\n"
	"test %eax, %eax\n"
	"jz 2f\n"
	"push %rdx\n"
	"ret\n"
	"2: jmp *%rdx\n"
#else
	"hint 34\n" /* bti c */
	"stp x29, x30, [sp, -16]!\n"
	"mov x0, x30\n"
	"bl before_vfork\n"
	"ldp x29, x30, [sp], 16\n"
	"mov x16, x0\n"
	"cbnz x1, 1f\n"
	"br x16\n"
	"1: blr x16\n"
	"hint 36\n" /* bti j */
	"bl after_vfork\n"
	"mov x30, x1\n"
#ifdef __ARM_FEATURE_GCS_DEFAULT
	"cbnz w0, 2f\n"
	"br x1\n"
#endif
	"2: ret\n"
#endif
	".size vfork, . - vfork\n.popsection");
ALSO_KNOWN_AS(vfork, __vfork);
