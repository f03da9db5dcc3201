package main

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// The fields are explained in ../history.py.
type event struct {
	Op       string  `json:"op"`
	Client   string  `json:"client"`
	Stream   string  `json:"stream"`
	Start    float64 `json:"start_s"`
	End      float64 `json:"end_s"`
	Outcome  string  `json:"outcome"`
	ID       string  `json:"id,omitempty"`
	Seq      uint64  `json:"seq,omitempty"`
	Key      string  `json:"key,omitempty"`
	Count    uint64  `json:"count,omitempty"`
	Expected string  `json:"expected,omitempty"`
	Error    string  `json:"error,omitempty"`
}

var (
	output     = json.NewEncoder(os.Stdout)
	outputLock sync.Mutex
)

// now reads the clock that Python calls monotonic.
func now() float64 {
	var t unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_MONOTONIC, &t); err != nil {
		log.Fatal(err)
	}
	return float64(t.Nano()) / 1e9
}

func (c *client) begin(op, stream string) event {
	return event{Op: op, Client: c.name, Stream: stream, Start: now()}
}

// end records the event. After an error its outcome is unknown, unless one has been set.
func (e event) end(err error) {
	e.End = now()
	if err == nil {
		e.Outcome = "ok"
	} else if e.Error = err.Error(); e.Outcome == "" {
		e.Outcome = "unknown"
	}
	outputLock.Lock()
	defer outputLock.Unlock()
	if err := output.Encode(e); err != nil {
		log.Fatal(err)
	}
}

// payload follows from the id, so any reader can tell whether it is intact.
func payload(id string) []byte {
	sum := sha256.Sum256([]byte(id))
	return append([]byte(id+" "), bytes.Repeat(sum[:], 1+int(sum[0]%16))...)
}

// idOf gives a damaged payload an id that nobody has written.
func idOf(data []byte) string {
	id, _, _ := bytes.Cut(data, []byte(" "))
	if !bytes.Equal(data, payload(string(id))) {
		return fmt.Sprintf("damaged %q", id[:min(len(id), 20)])
	}
	return string(id)
}
