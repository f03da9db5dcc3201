// Drives atomic batches, fast ingest, counters and batched gets through orbit.go, and prints what
// came of each as JSON.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/synadia-io/orbit.go/counters"
	"github.com/synadia-io/orbit.go/jetstreamext"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func appendEvents(ctx context.Context, js jetstream.JetStream, after uint64) (*jetstreamext.BatchAck, error) {
	flow := jetstreamext.BatchFlowControl{AckFirst: true, AckEvery: 7, AckTimeout: 20 * time.Second}
	batch := must(jetstreamext.NewBatchPublisher(js, flow))
	check(batch.Add("events.1.opened", nil, jetstreamext.WithBatchExpectLastSequenceForSubject(after, "events.1.*")))
	for range 48 {
		check(batch.Add("events.1.added", []byte("item")))
	}
	return batch.Commit(ctx, "events.1.paid", nil)
}

func main() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	conn := must(nats.Connect(os.Args[1]))
	defer conn.Close()
	js := must(jetstream.New(conn))
	seen := map[string]any{}

	events := must(js.CreateStream(ctx, jetstream.StreamConfig{
		Name: "EVENTS", Subjects: []string{"events.>"}, Replicas: 3,
		AllowAtomicPublish: true, AllowBatchPublish: true, AllowDirect: true,
	}))
	ack := must(appendEvents(ctx, js, 0))
	seen["atomic"] = []uint64{ack.Sequence, ack.BatchSize}

	var refusal *jetstream.APIError
	if _, err := appendEvents(ctx, js, 0); errors.As(err, &refusal) {
		seen["stale"] = refusal.ErrorCode
	}

	large := make([]*nats.Msg, 100)
	for i := range large {
		large[i] = &nats.Msg{Subject: "events.2.photo", Header: nats.Header{}, Data: make([]byte, 64<<10)}
	}
	ack = must(jetstreamext.PublishMsgBatch(ctx, js, large))
	seen["large"] = []uint64{ack.Sequence, ack.BatchSize}

	fast := must(jetstreamext.NewFastPublisher(js, jetstreamext.FastPublishFlowControl{
		Flow: 100, MaxOutstandingAcks: 2, AckTimeout: 20 * time.Second,
	}))
	for i := range 5000 {
		must(fast.Add("events.3.tick", fmt.Append(nil, i)))
	}
	ack = must(fast.Close(ctx))
	seen["fast"] = []uint64{ack.Sequence, ack.BatchSize}
	seen["stored"] = must(events.Info(ctx)).State.Msgs

	var ticks []string
	for msg, err := range must(jetstreamext.GetBatch(ctx, js, "EVENTS", 3, jetstreamext.GetBatchSubject("events.3.*"))) {
		ticks = append(ticks, string(must(msg, err).Data))
	}
	seen["ticks"] = ticks

	hits := must(counters.NewCounterFromStream(js, must(js.CreateStream(ctx, jetstream.StreamConfig{
		Name: "HITS", Subjects: []string{"hits.*"}, Replicas: 3, AllowMsgCounter: true, AllowDirect: true,
	}))))
	must(hits.AddInt(ctx, "hits.a", 5))
	must(hits.AddInt(ctx, "hits.b", 1))
	seen["added"] = must(hits.AddInt(ctx, "hits.a", -2))
	totals := map[string]int64{}
	for entry, err := range hits.GetMultiple(ctx, []string{"hits.*"}) {
		check(err)
		totals[entry.Subject] = entry.Value.Int64()
	}
	seen["totals"] = totals

	check(json.NewEncoder(os.Stdout).Encode(seen))
}
