// Command groups measures delivery in order per key, and prints one line of JSON. Message n has
// the subject keys.<partition>.<key>, and n as its payload.
//
//	plain       one consumer, and no order
//	group       a message group
//	partitions  a consumer for each partition, with one message in flight
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"jetray/clients/common"
)

const (
	partitions = 8
	poisonKey  = 0
)

var (
	mode     = flag.String("mode", "group", "plain, group or partitions")
	messages = flag.Int("messages", 200_000, "messages in all")
	keys     = flag.Int("keys", 10_000, "keys that they are spread over")
	members  = flag.Int("members", 1, "connections that consume")
	batch    = flag.Int("batch", 1000, "messages that a member asks for")
	handler  = flag.Duration("handler", 0, "the time that each message takes")
	poison   = flag.Bool("poison", false, "one key's first message always fails")

	ctx = context.Background()
)

func connect() jetstream.JetStream {
	return common.Must(jetstream.New(common.Connect(), jetstream.WithDefaultTimeout(time.Minute)))
}

func configs() (all []jetstream.ConsumerConfig) {
	config := jetstream.ConsumerConfig{Durable: "C", MaxAckPending: 20_000}
	switch *mode {
	case "plain":
	case "group":
		config.Metadata = map[string]string{"jetray.group.key": "subject"}
	case "partitions":
		for n := range partitions {
			name, filter := fmt.Sprint("C", n), fmt.Sprintf("keys.%d.*", n)
			all = append(all, jetstream.ConsumerConfig{Durable: name, FilterSubject: filter, MaxAckPending: 1})
		}
		return all
	default:
		log.Fatalf("-mode is plain, group or partitions, not %q", *mode)
	}
	return append(all, config)
}

func consume(name string, handle jetstream.MessageHandler) {
	consumer := common.Must(connect().Consumer(ctx, "KEYS", name))
	common.Must(consumer.Consume(handle, jetstream.PullMaxMessages(*batch)))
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
			n := common.Must(strconv.Atoi(string(message.Data())))
			time.Sleep(*handler)
			if *poison && n%*keys == poisonKey {
				common.Must(0, message.NakWithDelay(100*time.Millisecond))
				return
			}
			if finished[n%*keys].Add(1) != int64(n / *keys + 1) {
				reordered.Add(1)
			}
			common.Must(0, message.Ack())
			left.Done()
		})
	}
	left.Wait()
	return map[string]any{"messages": wanted, "seconds": time.Since(began).Seconds(), "reordered": reordered.Load()}
}

func main() {
	flag.Parse()
	all := configs()
	js := connect()
	stream := common.Must(js.CreateStream(ctx, jetstream.StreamConfig{Name: "KEYS", Subjects: []string{"keys.>"}, Replicas: *common.Replicas}))
	common.Fill(js, *messages, func(n int) (string, []byte) {
		return fmt.Sprintf("keys.%d.%d", n%*keys%partitions, n%*keys), fmt.Appendf(nil, "%0*d", *common.Size, n)
	})
	for _, config := range all {
		common.Must(stream.CreateConsumer(ctx, config))
	}
	outcome := drain(all)
	common.Must(0, js.DeleteStream(ctx, "KEYS"))
	common.Report(outcome)
}
