// Package common holds the flags and the steps that the benchmark's clients share.
package common

import (
	"encoding/json"
	"flag"
	"log"
	"os"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const fillWindow = 1000

var (
	URL      = flag.String("url", nats.DefaultURL, "the servers, separated by commas")
	Replicas = flag.Int("replicas", 3, "replicas of each stream")
	Size     = flag.Int("size", 128, "bytes in a message")
)

// Must ends the program on an error.
func Must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// Connect opens a new connection to the server.
func Connect() *nats.Conn {
	return Must(nats.Connect(*URL))
}

// Fill stores the messages numbered from 0 to before count, in order.
func Fill(js jetstream.JetStream, count int, message func(n int) (subject string, payload []byte)) {
	for first := 0; first < count; first += fillWindow {
		var acks []jetstream.PubAckFuture
		for n := first; n < min(first+fillWindow, count); n++ {
			acks = append(acks, Must(js.PublishAsync(message(n))))
		}
		for _, ack := range acks {
			select {
			case <-ack.Ok():
			case err := <-ack.Err():
				log.Fatal("filling the stream: ", err)
			}
		}
	}
}

// Report prints a run's outcome as one line of JSON.
func Report(outcome map[string]any) {
	Must(0, json.NewEncoder(os.Stdout).Encode(outcome))
}

// ReportRate prints the rate of a run, and the median and 99th percentile of any latencies.
func ReportRate(operations int, elapsed time.Duration, latencies []time.Duration) {
	outcome := map[string]any{"per_s": float64(operations) / elapsed.Seconds()}
	if count := len(latencies); count > 0 {
		slices.Sort(latencies)
		outcome["p50_us"] = latencies[count/2].Microseconds()
		outcome["p99_us"] = latencies[count*99/100].Microseconds()
	}
	Report(outcome)
}
