# One non-recursive build. Each folder's local.mk says what is built from that folder.

ACLOCAL_AMFLAGS = -I m4
AM_CPPFLAGS = -include config.h -I$(srcdir)/lib $(JANSSON_CFLAGS) $(FORMATS_CFLAGS) $(CUDA_CFLAGS) \
	$(OPENBLAS_CFLAGS) $(CHECK_CFLAGS)
AM_CFLAGS = -std=c11 -pthread -fvisibility=hidden -Wall -Wextra -Wshadow -Wstrict-prototypes \
	-Wmissing-prototypes -Wvla -Wno-missing-field-initializers
# Older compilers leave the vectoriser off at -O2.
vector_cflags = $(AM_CFLAGS) -ftree-vectorize
# Most programs are tests and benchmarks, which need no wrapper script from libtool.
installed_ldflags = -Wl,--as-needed
AM_LDFLAGS = $(installed_ldflags) -no-install

# The fragments add to these.
noinst_LTLIBRARIES =
CLEANFILES =
EXTRA_DIST = README.md CHANGELOG.md LICENSE dev .clang-format .clang-tidy pyproject.toml setup.py \
	MANIFEST.in

include lib/local.mk
include tools/local.mk
include bench/local.mk
include tests/local.mk

# Headers, kernels, Python files and docs enter the tarball by pattern, so the fragments list only
# the C sources.
dist_patterns = .*\.(h|cc|cu|cuh|pyi?|md|svg)|docs/examples/.*\.c
dist-hook: $(manual)
	chmod -R u+w $(distdir)
	cd $(srcdir) && find lib tools bench tests docs -regextype posix-extended \
		-regex '$(dist_patterns)' -exec cp -p --parents -t $(abs_builddir)/$(distdir) {} +
	$(MKDIR_P) $(distdir)/docs/man && cp $(manual_folder)/*.1 $(distdir)/docs/man
	find $(distdir) \( -name __pycache__ -o -name '*.log' -o -name '*.trs' \) -prune -exec rm -r {} +

AM_DISTCHECK_CONFIGURE_FLAGS = --with-cuda='$(with_cuda)' NVCCFLAGS='$(NVCCFLAGS)' \
	PYTHON='$(PYTHON)' --enable-fault-points
