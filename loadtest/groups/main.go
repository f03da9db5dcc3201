// Command groups measures delivery in order per key, and prints one line of JSON. Message n has
// the subject keys.<partition>.<key>, and n as its payload.
//
//	plain       one consumer, and no order
//	group       a message group
//	partitions  a consumer for each partition, with one message in flight
package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const (
	partitions = 8
	fillWindow = 1000
	poisonKey  = 0
)

var (
	url      = flag.String("url", nats.DefaultURL, "the server")
	mode     = flag.String("mode", "group", "plain, group or partitions")
	replicas = flag.Int("replicas", 3, "replicas of the stream")
	messages = flag.Int("messages", 200_000, "messages in all")
	keys     = flag.Int("keys", 10_000, "keys that they are spread over")
	members  = flag.Int("members", 1, "connections that consume")
	batch    = flag.Int("batch", 1000, "messages that a member asks for")
	size     = flag.Int("size", 128, "bytes in a message")
	handler  = flag.Duration("handler", 0, "the time that each message takes")
	poison   = flag.Bool("poison", false, "one key's first message always fails")

	ctx = context.Background()
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func connect() jetstream.JetStream {
	return must(jetstream.New(must(nats.Connect(*url)), jetstream.WithDefaultTimeout(time.Minute)))
}

func fill(js jetstream.JetStream) {
	for first := 0; first < *messages; first += fillWindow {
		var acks []jetstream.PubAckFuture
		for n := first; n < min(first+fillWindow, *messages); n++ {
			subject := fmt.Sprintf("keys.%d.%d", n%*keys%partitions, n%*keys)
			acks = append(acks, must(js.PublishAsync(subject, fmt.Appendf(nil, "%0*d", *size, n))))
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

func configs() (all []jetstream.ConsumerConfig) {
	config := jetstream.ConsumerConfig{Durable: "C", MaxAckPending: 20_000}
	switch *mode {
	case "group":
		config.Metadata = map[string]string{"jetray.group.key": "subject"}
	case "partitions":
		for n := range partitions {
			name, filter := fmt.Sprint("C", n), fmt.Sprintf("keys.%d.*", n)
			all = append(all, jetstream.ConsumerConfig{Durable: name, FilterSubject: filter, MaxAckPending: 1})
		}
		return all
	}
	return append(all, config)
}

func consume(name string, handle jetstream.MessageHandler) {
	consumer := must(connect().Consumer(ctx, "KEYS", name))
	must(consumer.Consume(handle, jetstream.PullMaxMessages(*batch)))
}

// drain returns how long the healthy keys took, and how many of their messages were out of order.
func drain(all []jetstream.ConsumerConfig) map[string]any {
	wanted := *messages
	if *poison {
		wanted -= (*messages + *keys - 1) / *keys
	}
	finished := make([]atomic.Int64, *keys)
	var reordered atomic.Int64
	var left sync.WaitGroup
	left.Add(wanted)
	began := time.Now()
	for member := range max(*members, len(all)) {
		consume(all[member%len(all)].Durable, func(message jetstream.Msg) {
			n := must(strconv.Atoi(string(message.Data())))
			time.Sleep(*handler)
			if *poison && n%*keys == poisonKey {
				must(0, message.NakWithDelay(100*time.Millisecond))
				return
			}
			if finished[n%*keys].Add(1) != int64(n / *keys + 1) {
				reordered.Add(1)
			}
			must(0, message.Ack())
			left.Done()
		})
	}
	left.Wait()
	return map[string]any{"messages": wanted, "seconds": time.Since(began).Seconds(), "reordered": reordered.Load()}
}

func main() {
	flag.Parse()
	js := connect()
	stream := must(js.CreateStream(ctx, jetstream.StreamConfig{Name: "KEYS", Subjects: []string{"keys.>"}, Replicas: *replicas}))
	fill(js)
	all := configs()
	for _, config := range all {
		must(stream.CreateConsumer(ctx, config))
	}
	outcome := drain(all)
	must(0, js.DeleteStream(ctx, "KEYS"))
	must(0, json.NewEncoder(os.Stdout).Encode(outcome))
}
