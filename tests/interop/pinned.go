//go:build pinned

// Package interop holds the Go programs that tests run. These imports keep their libraries, and
// the module with NATS's JSON schemas, pinned in go.mod.
package interop

import (
	_ "github.com/nats-io/jsm.go/api"
	_ "github.com/nats-io/nats.go"
	_ "github.com/synadia-io/orbit.go/counters"
	_ "github.com/synadia-io/orbit.go/jetstreamext"
	_ "github.com/synadia-io/orbit.go/pcgroups"
)
