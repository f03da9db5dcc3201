// Command publishers spreads acknowledged publishes over many connections or many streams, as fast
// as they are acknowledged or at a set rate. It prints one line of JSON.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"jetray/clients/common"
)

const timeout = 5 * time.Minute

var (
	streams     = flag.Int("streams", 1, "streams, which take the messages in turn")
	connections = flag.Int("connections", 1, "connections")
	messages    = flag.Int("messages", 100_000, "messages in all")
	window      = flag.Int("window", 1000, "unacknowledged messages on each connection")
	rate        = flag.Float64("rate", 0, "messages a second on each connection; 0 for no limit")
)

// publish fills in each message's latency. At a set rate that counts from when the message was due,
// so a stall is charged to all that it held up.
func publish(nc *nats.Conn, subjects []string, latencies []time.Duration) {
	inbox, payload, start := nats.NewInbox()+".", make([]byte, *common.Size), time.Now()
	sent, room := make([]time.Duration, len(latencies)), make(chan struct{}, *window)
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
		subject := subjects[number%len(subjects)]
		common.Must(0, nc.PublishRequest(subject, inbox+strconv.Itoa(number), payload))
	}
	acked.Wait()
}

func main() {
	flag.Parse()
	time.AfterFunc(timeout, func() { log.Fatal("the run timed out") })
	js := common.Must(jetstream.New(common.Connect(), jetstream.WithDefaultTimeout(timeout)))
	var subjects []string
	for number := range *streams {
		name := fmt.Sprintf("SPREAD%d", number)
		config := jetstream.StreamConfig{Name: name, Replicas: *common.Replicas}
		common.Must(js.CreateStream(context.Background(), config))
		subjects = append(subjects, name)
	}
	var clients []*nats.Conn
	for range *connections {
		clients = append(clients, common.Connect())
	}
	// Until a stream has answered once, its leader may not be known everywhere.
	for _, subject := range subjects {
		common.Must(js.Publish(context.Background(), subject, nil))
	}

	each := *messages / *connections
	latencies := make([]time.Duration, each**connections)
	var running sync.WaitGroup
	start := time.Now()
	for number, nc := range clients {
		running.Go(func() { publish(nc, subjects, latencies[number*each:][:each]) })
	}
	running.Wait()
	seconds := time.Since(start).Seconds()
	slices.Sort(latencies)
	common.Report(map[string]any{
		"per_s":  float64(len(latencies)) / seconds,
		"p50_us": latencies[len(latencies)/2].Microseconds(),
		"p99_us": latencies[len(latencies)*99/100].Microseconds(),
	})
}
