libtenshm_la_SOURCES += \
	lib/channel/common/channel.c \
	lib/channel/common/extents.c \
	lib/channel/common/heap-hazards.c \
	lib/channel/common/heap-large.c \
	lib/channel/common/heap.c \
	lib/channel/common/participants.c \
	lib/channel/common/slab-array.c \
	lib/channel/common/wakeup.c \
	lib/channel/dict/dict.c \
	lib/channel/dict/read.c \
	lib/channel/dict/table.c \
	lib/channel/dict/write.c \
	lib/channel/queue/done.c \
	lib/channel/queue/join.c \
	lib/channel/queue/put.c \
	lib/channel/queue/queue.c \
	lib/channel/queue/recover.c \
	lib/channel/queue/take.c \
	lib/channel/ring/get.c \
	lib/channel/ring/lanes.c \
	lib/channel/ring/large-messages.c \
	lib/channel/ring/put.c \
	lib/channel/ring/ring.c \
	lib/channel/ring/thread-exit.c \
	lib/channel/ring/watch.c
