# The library, and the modules and programs that it loads from the folder "tenshm" beside itself.

include_HEADERS = lib/tenshm.h
lib_LTLIBRARIES = libtenshm.la
libtenshm_la_SOURCES =
libtenshm_la_LIBADD = libcore.la libcommon.la libconvert.la -lm
libtenshm_la_LDFLAGS = $(installed_ldflags) -version-info 1:0:0 -no-undefined -Wl,-z,nodelete \
	-Wl,--version-script=$(srcdir)/lib/tenshm.map

# libcommon has no state of its own, so modules can link it too. libcore is the segment layer, which
# the keeper and the spawner link too.
noinst_LTLIBRARIES += libcommon.la libcore.la
libcommon_la_SOURCES =
libcommon_la_LIBADD = $(JANSSON_LIBS)
libcore_la_SOURCES =

# A module exports its entry point alone; clang would add the resolvers of cloned functions.
pkglib_LTLIBRARIES =
module_ldflags = $(installed_ldflags) -module -avoid-version -shared \
	-export-symbols-regex '^(tenshm_module|PyInit__core)$$'

# These are the programs that the library starts.
helperdir = $(pkglibdir)
helper_PROGRAMS =

# Each fragment lists its compiled kernels here, and lib/cuda/local.mk has the rule for them.
fatbins =

include lib/core/local.mk
include lib/keeper/local.mk
include lib/data/local.mk
include lib/channel/local.mk
include lib/serve/local.mk
include lib/pool/local.mk
include lib/formats/local.mk
include lib/engines/local.mk
include lib/train/local.mk
include lib/cuda/local.mk
include lib/python/local.mk

# The build tree gets a folder "tenshm" too, so that the library finds its modules there.
all-local: $(pkglib_LTLIBRARIES) $(helper_PROGRAMS) libtenshm.la
	@$(MKDIR_P) .libs/tenshm
	@for module in $(pkglib_LTLIBRARIES:.la=.so); do ln -sf ../$$module .libs/tenshm/; done
	@for program in $(helper_PROGRAMS); do ln -sf ../../$$program .libs/tenshm/; done

pkgconfig_DATA = tenshm.pc

# These are for CMake's find_package(). Make writes them, because the installation folders may be
# changed after configure.
cmakedir = $(libdir)/cmake/tenshm
cmake_DATA = tenshm-config.cmake tenshm-config-version.cmake
$(cmake_DATA): %: lib/cmake/%.in Makefile
	$(AM_V_GEN)sed -e 's|@libdir[@]|$(libdir)|' -e 's|@includedir[@]|$(includedir)|' \
		-e 's|@VERSION[@]|$(VERSION)|' $< >$@

# The loader searches /usr/local/lib and the like through a cache, which libtool leaves stale.
install-exec-hook:
	@PATH=$$PATH:/sbin; if test -z "$(DESTDIR)" && test -w /etc/ld.so.cache && \
		ldconfig -NXv 2>/dev/null | grep -q '^$(libdir):'; then ldconfig; fi

EXTRA_DIST += lib/cmake lib/tenshm.map
CLEANFILES += $(cmake_DATA)
