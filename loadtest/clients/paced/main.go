// Command paced publishes to a new stream on one connection, as fast as the messages are
// acknowledged or at a set rate. It prints one line of JSON.
package main

import (
	"context"
	"flag"
	"log"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"jetray/clients/common"
)

const (
	stream  = "PACED"
	timeout = 5 * time.Minute
	window  = 1000 // unacknowledged messages
)

var (
	messages = flag.Int("messages", 100_000, "messages in all")
	rate     = flag.Float64("rate", 0, "messages a second; 0 for no limit")
)

// publish returns each message's latency. At a set rate that counts from when the message was due,
// so a stall is charged to all that it held up.
func publish(nc *nats.Conn) []time.Duration {
	inbox, payload, start := nats.NewInbox()+".", make([]byte, *common.Size), time.Now()
	sent, latencies := make([]time.Duration, *messages), make([]time.Duration, *messages)
	room := make(chan struct{}, window)
	var acked sync.WaitGroup
	acked.Add(len(latencies))
	common.Must(nc.Subscribe(inbox+"*", func(ack *nats.Msg) {
		if len(ack.Data) == 0 || strings.Contains(string(ack.Data), `"error"`) {
			log.Fatalf("a publish was refused: %s%v", ack.Data, ack.Header)
		}
		<-room
		number := common.Must(strconv.Atoi(ack.Subject[len(inbox):]))
		latencies[number] = time.Since(start) - sent[number]
		acked.Done()
	}))
	for number := range latencies {
		if *rate > 0 {
			sent[number] = time.Duration(float64(number) / *rate * float64(time.Second))
			time.Sleep(sent[number] - time.Since(start))
		}
		room <- struct{}{}
		if *rate == 0 {
			sent[number] = time.Since(start)
		}
		common.Must(0, nc.PublishRequest(stream, inbox+strconv.Itoa(number), payload))
	}
	acked.Wait()
	return latencies
}

func main() {
	flag.Parse()
	time.AfterFunc(timeout, func() { log.Fatal("the run timed out") })
	ctx, nc := context.Background(), common.Connect()
	js := common.Must(jetstream.New(nc, jetstream.WithDefaultTimeout(timeout)))
	common.Must(js.CreateStream(ctx, jetstream.StreamConfig{Name: stream, Replicas: *common.Replicas}))
	// Until a stream has answered once, its leader may not be known everywhere.
	common.Must(js.Publish(ctx, stream, nil))

	start := time.Now()
	latencies := publish(nc)
	common.ReportRate(*messages, time.Since(start), latencies)
}
