// Command tour uses one part of JetStream through nats.go, and prints what it sees.
// Usage: tour URL stream|kv|copies|objects REPLICAS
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
	"time"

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

// copies sources and mirrors a bucket, one of whose keys expires.
func copies(js jetstream.JetStream) {
	bucket := func(config jetstream.KeyValueConfig) jetstream.KeyValue {
		config.Replicas = replicas
		return must(js.CreateKeyValue(ctx, config))
	}
	shop := bucket(jetstream.KeyValueConfig{Bucket: "shop", LimitMarkerTTL: time.Minute})
	all := bucket(jetstream.KeyValueConfig{
		Bucket: "all", Sources: []*jetstream.StreamSource{{Name: "shop"}},
	})
	bucket(jetstream.KeyValueConfig{Bucket: "spare", Mirror: &jetstream.StreamSource{Name: "shop"}})
	watcher := must(all.WatchAll(ctx, jetstream.UpdatesOnly()))
	mirrored := must(js.OrderedConsumer(ctx, "KV_spare", jetstream.OrderedConsumerConfig{}))
	must(shop.PutString(ctx, "tea", "1"))
	fmt.Println("sourced", (<-watcher.Updates()).Key())
	message := must(mirrored.Next())
	fmt.Println("mirrored", message.Subject(), must(message.Metadata()).Sequence.Stream)

	expiry := must(shop.Watch(ctx, "offer", jetstream.UpdatesOnly()))
	must(shop.Create(ctx, "offer", []byte("2"), jetstream.KeyTTL(time.Second)))
	<-expiry.Updates()
	fmt.Println("expired", (<-expiry.Updates()).Operation() == jetstream.KeyValuePurge)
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
	parts := map[string]func(jetstream.JetStream){
		"stream": stream, "kv": kv, "copies": copies, "objects": objects,
	}
	parts[os.Args[2]](must(jetstream.New(nc)))
}
