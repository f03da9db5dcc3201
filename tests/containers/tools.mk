# The programs that `make test-containers` needs, in .tools/containers.

CONTAINER_TOOLS := .tools/containers
KUBERAY := github.com/ray-project/kuberay/ray-operator@v1.8.0
CONDA_PACKAGES := buildah=1.43.0 docker-compose=5.5.1 etcd=3.4.16 \
	kubernetes-client=1.34.3 kubernetes-server=1.34.3
# Unoptimised, they build in half the time.
GO_QUICKLY := -gcflags='all=-N -l'

$(CONTAINER_TOOLS)/ready: tests/containers/tools.mk $(wildcard tests/containers/lint_dockerfile/*) \
		| $(CONTAINER_TOOLS)/debian $(CONTAINER_TOOLS)/netavark
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)/conda" \
		--override-channels --channel conda-forge $(CONDA_PACKAGES)
	GOBIN="$(CURDIR)/$(@D)/bin" go install $(GO_QUICKLY) $(KUBERAY)
	install -m 644 "$$(go list -m -f '{{.Dir}}' $(KUBERAY))"/config/crd/bases/*.yaml -D -t $(@D)/crds
	go -C tests/containers/lint_dockerfile build $(GO_QUICKLY) -o "$(CURDIR)/$(@D)/bin/" .
	touch $@

# The files of the image that stands in for python:3.11-slim-bookworm.
$(CONTAINER_TOOLS)/debian:
	rm -rf $@.new && mkdir -p $(@D)
	debootstrap --variant=minbase --include=ca-certificates,libpython3-dev,netbase,python3-venv \
		bookworm $@.new >$@.log
	rm $@.new/var/cache/apt/archives/*.deb
	mv $@.new $@

# Buildah does not start without it, and conda-forge does not have it.
$(CONTAINER_TOOLS)/netavark:
	mkdir -p $(@D) && cd $(@D) && apt-get download -qq netavark
	dpkg-deb --extract $@_*.deb $@ && rm $@_*.deb
