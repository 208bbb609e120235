# The demo and the benchmarks.

noinst_LTLIBRARIES += bench/libharness.la
bench_libharness_la_SOURCES = bench/harness/harness.c bench/harness/perceptron.c
bench_ldadd = bench/libharness.la tools/libcli.la libtenshm.la $(JANSSON_LIBS) -lm

noinst_PROGRAMS = demo bench/channels/messages bench/channels/dict bench/files/attach \
	bench/observe bench/serving/dense bench/starting/leader bench/sweep/train bench/weights/publish
demo_SOURCES = bench/demo.c
demo_LDADD = $(bench_ldadd)
bench_files_attach_LDADD = $(bench_ldadd)
bench_observe_LDADD = $(bench_ldadd)
bench_serving_dense_SOURCES = bench/serving/dense.c bench/serving/dense-worker.c
bench_serving_dense_LDADD = $(bench_ldadd)
bench_starting_leader_SOURCES = \
	bench/starting/leader.c \
	bench/starting/trial.c \
	bench/starting/worker.c
bench_starting_leader_LDADD = $(bench_ldadd)
bench_sweep_train_LDADD = $(bench_ldadd)
bench_weights_publish_LDADD = $(bench_ldadd)

bench_channels_messages_SOURCES = \
	bench/channels/messages.c \
	bench/channels/plan.c \
	bench/channels/timed-workers.c \
	bench/channels/transport-pipe.c \
	bench/channels/transport-tenshm.c
bench_channels_messages_CPPFLAGS = $(AM_CPPFLAGS) $(CK_CFLAGS) $(ZMQ_CFLAGS) $(ICEORYX_CFLAGS)
bench_channels_messages_LDADD = $(bench_ldadd) $(ZMQ_LIBS) $(ICEORYX_LIBS)
if HAVE_CK
bench_channels_messages_SOURCES += bench/channels/transport-ck.c
endif
if HAVE_ZMQ
bench_channels_messages_SOURCES += bench/channels/transport-zmq.c
endif
if HAVE_ICEORYX
bench_channels_messages_SOURCES += bench/channels/transport-iceoryx.c
endif
if HAVE_BOOST
bench_channels_messages_LDADD += bench/transport-boost.o -lstdc++
endif
bench/transport-boost.o: bench/channels/transport-boost.cc bench/channels/transport.h
	$(AM_V_GEN)$(MKDIR_P) $(@D) && $(BOOST_CXX) $(CPPFLAGS) -O2 -DNDEBUG -fPIC -Wall -c -o $@ $<

bench_channels_dict_SOURCES = \
	bench/channels/dict.c \
	bench/channels/plan.c \
	bench/channels/timed-workers.c \
	bench/channels/store-tenshm.c
bench_channels_dict_CPPFLAGS = $(AM_CPPFLAGS) $(LMDB_CFLAGS) $(TDB_CFLAGS)
bench_channels_dict_LDADD = $(bench_ldadd) $(LMDB_LIBS) $(TDB_LIBS)
if HAVE_LMDB
bench_channels_dict_SOURCES += bench/channels/store-lmdb.c
endif
if HAVE_TDB
bench_channels_dict_SOURCES += bench/channels/store-tdb.c
endif

EXTRA_DIST += bench/python/requirements.txt bench/results
CLEANFILES += bench/transport-boost.o
