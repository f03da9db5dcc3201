package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/synadia-io/orbit.go/jetstreamext"
)

// fromLeader gives the subject and the id of a message, which are empty if there is none.
func (c *client) fromLeader(stream string, seq uint64) (subject, id string, err error) {
	request := fmt.Appendf(nil, `{"seq":%d}`, seq)
	reply, err := c.js.Conn().Request("$JS.API.STREAM.MSG.GET."+stream, request, patience)
	if err != nil {
		return "", "", err
	}
	var answer struct {
		Error   *jetstream.APIError
		Message struct {
			Subject string
			Data    []byte
		}
	}
	switch err := json.Unmarshal(reply.Data, &answer); {
	case err != nil:
		return "", "", err
	case answer.Error == nil:
		return answer.Message.Subject, idOf(answer.Message.Data), nil
	case answer.Error.ErrorCode == jetstream.JSErrCodeMessageNotFound:
		return "", "", nil
	}
	return "", "", answer.Error
}

func (c *client) get(stream string, seq uint64) {
	e := c.begin("get", stream)
	var err error
	e.Seq = seq
	e.Key, e.ID, err = c.fromLeader(stream, seq)
	e.end(err)
}

func (c *client) workOnJob() {
	c.work("JOBS", "WORK", func(seq uint64) { c.get("JOBS", seq) })
}

func (c *client) workOnOrder() {
	c.work("ORDERS", "GROUP", func(uint64) {})
}

// work takes messages one by one. Most it acks, some it naks, and a few it lets time out.
func (c *client) work(stream, name string, confirmed func(seq uint64)) {
	defer c.rest()
	consumer, err := c.js.Consumer(context.Background(), stream, name)
	for turn := 0; err == nil && turn < 3; turn++ {
		e := c.begin("deliver", stream)
		var msg jetstream.Msg
		if msg, err = consumer.Next(jetstream.FetchMaxWait(time.Second)); err != nil {
			return
		}
		e = delivered(e, msg)
		time.Sleep(time.Duration(c.random.IntN(20)) * time.Millisecond)

		e.Start = now()
		switch luck := c.random.IntN(200); {
		case e.Key == stuckKey:
			e.Op = "nak"
			e.end(msg.NakWithDelay(time.Second))
		case luck == 0:
		case luck < 10:
			e.Op = "nak"
			e.end(msg.Nak())
		default:
			ctx, cancel := context.WithTimeout(context.Background(), patience)
			e.Op, err = "ack", msg.DoubleAck(ctx)
			cancel()
			if e.end(err); err == nil {
				confirmed(e.Seq)
			}
		}
	}
}

func delivered(e event, msg jetstream.Msg) event {
	about, err := msg.Metadata()
	if err == nil {
		e.Seq, e.Count = about.Sequence.Stream, about.NumDelivered
	}
	e.ID, e.Key = idOf(msg.Data()), msg.Subject()
	e.end(err)
	return e
}

// A tail reads a stream as it grows, and so sees what a later look could not.
type tail struct {
	stream string
	next   uint64
}

func newTail(stream string) *tail { return &tail{stream: stream, next: 1} }

func (t *tail) follow(c *client) {
	defer c.rest()
	consumer, err := c.js.CreateConsumer(context.Background(), t.stream, jetstream.ConsumerConfig{
		DeliverPolicy: jetstream.DeliverByStartSequencePolicy, OptStartSeq: t.next,
		AckPolicy: jetstream.AckNonePolicy, MemoryStorage: true, Replicas: 1,
		InactiveThreshold: 5 * time.Second,
	})
	for flowing := err == nil; flowing; {
		e := c.begin("see", t.stream)
		batch, err := consumer.Fetch(200, jetstream.FetchMaxWait(time.Second))
		if err != nil {
			return
		}
		flowing = false
		for msg := range batch.Messages() {
			t.next, flowing = delivered(e, msg).Seq+1, true
		}
	}
}

func (c *client) dump(name string) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	stream, err := c.js.Stream(ctx, name)
	if err != nil {
		return err
	}
	state := stream.CachedInfo().State
	found := func(seq uint64, subject, id string) {
		e := c.begin("stored", name)
		e.Seq, e.Key, e.ID = seq, subject, id
		e.end(nil)
	}
	if !*direct {
		return c.dumpSingly(name, state, found)
	}
	for next := uint64(1); next <= state.LastSeq; {
		batch, err := jetstreamext.GetBatch(ctx, c.js, name, 2000, jetstreamext.GetBatchSeq(next))
		if err != nil {
			return err
		}
		for msg, err := range batch {
			if errors.Is(err, jetstreamext.ErrNoMessages) {
				return nil
			} else if err != nil {
				return err
			}
			found(msg.Sequence, msg.Subject, idOf(msg.Data))
			next = msg.Sequence + 1
		}
	}
	return nil
}

func (c *client) dumpSingly(name string, state jetstream.StreamState, found func(uint64, string, string)) error {
	failures := make([]error, 32)
	var lanes sync.WaitGroup
	for lane := range failures {
		lanes.Go(func() {
			for seq := max(state.FirstSeq, 1) + uint64(lane); seq <= state.LastSeq; seq += uint64(len(failures)) {
				subject, id, err := c.fromLeader(name, seq)
				if failures[lane] = err; err != nil {
					return
				} else if id != "" {
					found(seq, subject, id)
				}
			}
		})
	}
	lanes.Wait()
	return errors.Join(failures...)
}
