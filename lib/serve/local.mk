libtenshm_la_SOURCES += \
	lib/serve/client/blocking.c \
	lib/serve/client/call.c \
	lib/serve/client/client.c \
	lib/serve/client/exchange.c \
	lib/serve/client/notifier.c \
	lib/serve/client/session.c \
	lib/serve/client/wait.c \
	lib/serve/server/advice.c \
	lib/serve/server/batch-arrays.c \
	lib/serve/server/batch.c \
	lib/serve/server/connection.c \
	lib/serve/server/dataset-cache.c \
	lib/serve/server/departures.c \
	lib/serve/server/loop.c \
	lib/serve/server/overload.c \
	lib/serve/server/pacer.c \
	lib/serve/server/queue.c \
	lib/serve/server/regions.c \
	lib/serve/server/request.c \
	lib/serve/server/server.c \
	lib/serve/server/stats.c \
	lib/serve/server/succession.c \
	lib/serve/wire.c
