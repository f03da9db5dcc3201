// lint_dockerfile runs BuildKit's checks, which are those of `docker build --check`, on the
// Dockerfile that it is given. It needs no engine and no registry.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"runtime"

	"github.com/moby/buildkit/client/llb"
	"github.com/moby/buildkit/client/llb/sourceresolver"
	"github.com/moby/buildkit/frontend/dockerfile/dockerfile2llb"
	digest "github.com/opencontainers/go-digest"
)

// blankImages answers for every base image with a config that sets nothing.
type blankImages struct{}

func (blankImages) ResolveImageConfig(_ context.Context, name string, _ sourceresolver.Opt) (string, digest.Digest, []byte, error) {
	config := fmt.Appendf(nil, `{"os": "linux", "architecture": %q, "rootfs": {"type": "layers", "diff_ids": [%q]}}`,
		runtime.GOARCH, digest.FromString(name))
	return name, digest.FromBytes(config), config, nil
}

func main() {
	path := os.Args[1]
	text, err := os.ReadFile(path)
	if err != nil {
		log.Fatal(err)
	}
	scratch := llb.Scratch()
	source := llb.NewSourceMap(&scratch, path, "Dockerfile", text)
	if source.Definition, err = scratch.Marshal(context.Background()); err != nil {
		log.Fatal(err)
	}
	options := dockerfile2llb.ConvertOpt{SourceMap: source, MetaResolver: blankImages{}}
	results, err := dockerfile2llb.DockerfileLint(context.Background(), text, options)
	if err != nil {
		log.Fatal(err)
	}
	if err := results.PrintTo(os.Stdout, nil); err != nil {
		log.Fatal(err)
	}
	if results.Error != nil {
		log.Fatal(results.Error.Message)
	}
	if len(results.Warnings) > 0 {
		os.Exit(1)
	}
}
