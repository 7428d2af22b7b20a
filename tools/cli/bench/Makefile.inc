# shunt bench
shunt_SOURCES += \
	tools/cli/bench/address.h \
	tools/cli/bench/capture.c \
	tools/cli/bench/chart.c \
	tools/cli/bench/client.c \
	tools/cli/bench/command.c \
	tools/cli/bench/control.c tools/cli/bench/control.h \
	tools/cli/bench/cpus.c tools/cli/bench/cpus.h \
	tools/cli/bench/feed.c \
	tools/cli/bench/floor_memory.c \
	tools/cli/bench/floor_verbs.c \
	tools/cli/bench/histogram.c tools/cli/bench/histogram.h \
	tools/cli/bench/idle.c \
	tools/cli/bench/in_place.c \
	tools/cli/bench/json.c \
	tools/cli/bench/launch.c tools/cli/bench/launch.h \
	tools/cli/bench/listener.c \
	tools/cli/bench/notes.c \
	tools/cli/bench/plain.c \
	tools/cli/bench/plan.h \
	tools/cli/bench/progress.c \
	tools/cli/bench/report.c \
	tools/cli/bench/rounds.c \
	tools/cli/bench/series.c \
	tools/cli/bench/server.c \
	tools/cli/bench/talk.c tools/cli/bench/talk.h \
	tools/cli/bench/trial.c tools/cli/bench/trial.h \
	tools/cli/bench/veth.c tools/cli/bench/veth.h \
	tools/cli/bench/visits.c \
	tools/cli/bench/worker.c tools/cli/bench/worker.h
