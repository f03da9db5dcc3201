// Command tour uses one part of JetStream through nats.go, and prints what it sees.
// Usage: tour URL stream|kv|objects REPLICAS
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

var (
	ctx      = context.Background()
	replicas = must(strconv.Atoi(os.Args[3]))
)

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func stream(js jetstream.JetStream) {
	orders := must(js.CreateStream(ctx, jetstream.StreamConfig{
		Name: "ORDERS", Subjects: []string{"orders.*"}, Replicas: replicas,
	}))
	for _, item := range []string{"tea", "milk", "tea", "jam"} {
		ack := must(js.Publish(ctx, "orders."+item, []byte(item), jetstream.WithMsgID(item)))
		fmt.Println("stored", ack.Sequence, ack.Duplicate)
	}
	fmt.Println("last", string(must(orders.GetLastMsgForSubject(ctx, "orders.milk")).Data))

	packer := must(orders.CreateConsumer(ctx, jetstream.ConsumerConfig{Durable: "packer"}))
	must(js.Conn().Request(must(packer.Next()).Reply(), []byte("-NAK"), nats.DefaultTimeout))
	messages := must(packer.Messages())
	for range 3 {
		message := must(messages.Next())
		fmt.Println("pulled", string(message.Data()), must(message.Metadata()).NumDelivered)
		check(message.DoubleAck(ctx))
	}
	messages.Stop()
	fmt.Println("floor", must(packer.Info(ctx)).AckFloor.Stream)

	ordered := must(orders.OrderedConsumer(ctx, jetstream.OrderedConsumerConfig{
		FilterSubjects: []string{"orders.tea", "orders.jam"},
	}))
	for message := range must(ordered.Fetch(2)).Messages() {
		fmt.Println("ordered", string(message.Data()))
	}
}

func kv(js jetstream.JetStream) {
	prices := must(js.CreateKeyValue(ctx, jetstream.KeyValueConfig{
		Bucket: "prices", History: 2, Replicas: replicas,
	}))
	first := must(prices.Create(ctx, "tea", []byte("1")))
	must(prices.Update(ctx, "tea", []byte("2"), first))
	_, stale := prices.Update(ctx, "tea", []byte("9"), first)
	fmt.Println("stale", errors.Is(stale, jetstream.ErrKeyExists))
	must(prices.PutString(ctx, "tea", "3"))
	for _, entry := range must(prices.History(ctx, "tea")) {
		fmt.Println("history", entry.Revision(), string(entry.Value()))
	}

	watcher := must(prices.WatchAll(ctx, jetstream.UpdatesOnly()))
	must(prices.PutString(ctx, "jam", "4"))
	must(prices.PutString(ctx, "milk", "5"))
	check(prices.Purge(ctx, "tea"))
	for range 3 {
		entry := <-watcher.Updates()
		fmt.Println("watched", entry.Key(), entry.Operation() == jetstream.KeyValuePut)
	}
	check(watcher.Stop())
	keys := must(prices.Keys(ctx))
	slices.Sort(keys)
	fmt.Println("keys", strings.Join(keys, " "))
	fmt.Println("get", string(must(prices.Get(ctx, "jam")).Value()))
}

func objects(js jetstream.JetStream) {
	files := must(js.CreateObjectStore(ctx, jetstream.ObjectStoreConfig{
		Bucket: "files", Replicas: replicas,
	}))
	big := bytes.Repeat([]byte("0123456789"), 500_000)
	must(files.PutString(ctx, "big", "to be replaced"))
	fmt.Println("size", must(files.PutBytes(ctx, "big", big)).Size)
	must(files.PutString(ctx, "small", "note"))
	fmt.Println("equal", bytes.Equal(must(files.GetBytes(ctx, "big")), big))
	check(files.Delete(ctx, "big"))
	for _, info := range must(files.List(ctx)) {
		fmt.Println("listed", info.Name)
	}
}

func main() {
	nc := must(nats.Connect(os.Args[1]))
	defer nc.Close()
	parts := map[string]func(jetstream.JetStream){"stream": stream, "kv": kv, "objects": objects}
	parts[os.Args[2]](must(jetstream.New(nc)))
}
