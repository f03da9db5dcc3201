// Command workqueue keeps one job per subject in a WorkQueue stream. In each round, all workers at
// once fetch a job, ack it with confirmation and publish it again. It prints one line of JSON, and
// leaves the stream JOBS behind so that its use of the disk can be measured.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"jetray/clients/common"
)

const timeout = 60 * time.Second

var (
	jobs    = flag.Int("jobs", 100_000, "jobs in the stream")
	workers = flag.Int("workers", 20_000, "jobs handled at once in a round")
	rounds  = flag.Int("rounds", 7, "rounds")

	refused, timeouts atomic.Int64
)

func recycle(js jetstream.JetStream, consumer jetstream.Consumer) error {
	job, err := consumer.Next(jetstream.FetchMaxWait(timeout))
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	if err := job.DoubleAck(ctx); err != nil {
		return err
	}
	_, err = js.Publish(ctx, job.Subject(), job.Data())
	return err
}

func count(err error) {
	var refusal *jetstream.APIError
	switch {
	case err == nil:
	case errors.As(err, &refusal):
		refused.Add(1)
	case errors.Is(err, nats.ErrTimeout), errors.Is(err, context.DeadlineExceeded),
		errors.Is(err, jetstream.ErrNoHeartbeat):
		timeouts.Add(1)
	default:
		log.Fatal(err)
	}
}

func main() {
	flag.Parse()
	ctx := context.Background()
	nc := common.Connect()
	defer nc.Close()
	js := common.Must(jetstream.New(nc, jetstream.WithPublishAsyncTimeout(timeout)))
	stream := common.Must(js.CreateStream(ctx, jetstream.StreamConfig{
		Name:                 "JOBS",
		Subjects:             []string{"jobs.*"},
		Replicas:             *common.Replicas,
		Retention:            jetstream.WorkQueuePolicy,
		Discard:              jetstream.DiscardNew,
		MaxMsgsPerSubject:    1,
		DiscardNewPerSubject: true,
	}))
	payload := make([]byte, *common.Size)
	common.Fill(js, *jobs, func(job int) (string, []byte) { return fmt.Sprintf("jobs.%d", job), payload })
	consumer := common.Must(stream.CreateConsumer(ctx, jetstream.ConsumerConfig{
		Durable:       "workers",
		AckPolicy:     jetstream.AckExplicitPolicy,
		AckWait:       2 * timeout,
		MaxWaiting:    *workers,
		MaxAckPending: -1,
	}))

	var seconds []float64
	for range *rounds {
		var round sync.WaitGroup
		start := time.Now()
		for range *workers {
			round.Go(func() { count(recycle(js, consumer)) })
		}
		round.Wait()
		seconds = append(seconds, time.Since(start).Seconds())
	}

	state := common.Must(stream.Info(ctx)).State
	common.Report(map[string]any{
		"rounds_s":   seconds,
		"refused":    refused.Load(),
		"timeouts":   timeouts.Load(),
		"remaining":  state.Msgs,
		"live_bytes": state.Bytes,
	})
}
