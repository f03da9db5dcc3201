package main

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/synadia-io/orbit.go/jetstreamext"
)

const (
	orderKeys = 6
	stuckKey  = "orders.stuck"
	kvKeys    = 2
	accounts  = 8
)

// publish tries twice with one message id. Each try is an event.
func (c *client) publish(stream, subject, id string) *jetstream.PubAck {
	for range 2 {
		e := c.begin("publish", stream)
		e.ID, e.Key = id, subject
		ack, err := c.js.Publish(
			context.Background(), subject, payload(id),
			jetstream.WithMsgID(id), jetstream.WithRetryAttempts(0),
		)
		if err == nil {
			e.Seq = ack.Sequence
		} else if errors.Is(err, jetstream.ErrNoStreamResponse) {
			e.Outcome = "refused"
		}
		e.end(err)
		if err == nil {
			return ack
		}
	}
	return nil
}

// appendToLog has a few messages in flight at once, and reads the first back.
func (c *client) appendToLog() {
	var flight sync.WaitGroup
	for i := range 1 + c.random.IntN(4) {
		id := c.newID()
		flight.Go(func() {
			if ack := c.publish("LOG", "log."+c.name, id); ack != nil && i == 0 {
				c.get("LOG", ack.Sequence)
			}
		})
	}
	flight.Wait()
	c.rest()
}

func (c *client) appendBatch() {
	e := c.begin("batch", "LOG")
	e.ID, e.Count = c.newID(), 2+c.random.Uint64N(10)
	var messages []*nats.Msg
	for i := range e.Count {
		data := payload(fmt.Sprintf("%s/%d", e.ID, i))
		messages = append(messages, &nats.Msg{Subject: "log." + c.name, Header: nats.Header{}, Data: data})
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	ack, err := jetstreamext.PublishMsgBatch(ctx, c.js, messages)
	if err == nil {
		e.Seq = ack.Sequence
	}
	e.end(err)
	c.rest()
	c.rest()
}

func (c *client) addJob() {
	c.publish("JOBS", "jobs", c.newID())
	c.rest()
}

func (c *client) addOrder() {
	key := fmt.Sprint("orders.", c.random.IntN(orderKeys))
	if c.made%20 == 0 {
		key = stuckKey
	}
	c.publish("ORDERS", key, c.newID())
	c.rest()
}

// addPayment sometimes sends several to one account, so that workers get runs.
func (c *client) addPayment() {
	key := fmt.Sprint("payments.", c.random.IntN(accounts))
	for range max(1, c.random.IntN(8)-4) {
		c.publish("PAYMENTS", key, c.newID())
	}
	c.rest()
}

// compareAndSet reads a key, and replaces what it read after others have had time to.
func (c *client) compareAndSet() {
	defer c.rest()
	ctx := context.Background()
	bucket, err := c.js.KeyValue(ctx, "STATE")
	for err == nil && c.random.IntN(20) > 0 {
		read := c.begin("read", "KV_STATE")
		read.Key = fmt.Sprint("key", c.random.IntN(kvKeys))
		var entry jetstream.KeyValueEntry
		if entry, err = bucket.Get(ctx, read.Key); err == nil {
			read.ID, read.Seq = idOf(entry.Value()), entry.Revision()
		} else if errors.Is(err, jetstream.ErrKeyNotFound) {
			err = nil
		}
		if read.end(err); err != nil {
			return
		}
		c.rest()

		write := c.begin("swap", "KV_STATE")
		write.Key, write.Expected, write.ID = read.Key, read.ID, c.newID()
		seq, failure := bucket.Update(ctx, write.Key, payload(write.ID), read.Seq)
		if write.Seq = seq; hasCode(failure, jetstream.JSErrCodeStreamWrongLastSequence) {
			write.Outcome = "refused"
		}
		write.end(failure)
	}
}

func hasCode(err error, code jetstream.ErrorCode) bool {
	var refusal *jetstream.APIError
	return errors.As(err, &refusal) && refusal.ErrorCode == code
}
