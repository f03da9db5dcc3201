package main

import (
	"encoding/json"
	"fmt"
	"log"
	"runtime"
	"strconv"
	"sync"
	"time"

	"jetray/clients/common"
)

const (
	streamName   = "LOAD"
	consumerName = "C"
	window       = 1000 // unacked publishes
	largeWindow  = 100
	pullBatch    = 500
	eventsLength = 3 // messages in a batch of the events workload
	// Subscribers read in steps of at most this many messages and bytes, and the publisher is at
	// most stepsAhead steps ahead of them.
	stepMessages = 1000
	stepBytes    = 128_000
	stepsAhead   = 20
)

// Each workload connects, calls begin, and returns its latencies, if its operations have any.
var workloads = map[string]func() []time.Duration{
	"service":   service,
	"events":    events,
	"queue":     queue,
	"streams":   func() []time.Duration { return publishInWindow(window, ownStream) },
	"sync":      publishInTurn,
	"pipeline":  pipeline,
	"get":       get,
	"get-local": get,
	"request":   request,
	"async":     func() []time.Duration { return publishInWindow(window, subject) },
	"atomic":    atomic,
	"consume":   consume,
	"large":     func() []time.Duration { return publishInWindow(largeWindow, subject) },
	"core":      func() []time.Duration { return broadcast([]client{connect(0)}) },
	"fanout":    func() []time.Duration { return broadcast(connectMany()) },
}

func subject(n int) string   { return streamName + "." + strconv.Itoa(n%*subjects) }
func ownStream(n int) string { return streamName + strconv.Itoa(n%*subjects) + ".a" }

func connectMany() []client {
	clients := make([]client, *connections)
	for n := range clients {
		clients[n] = connect(1 + n)
	}
	return clients
}

// timeEach starts the clock, and deals operations 0 to count-1 out to the workers in turn. Each
// worker does one at a time.
func timeEach(count, workers int, operation func(worker, n int)) []time.Duration {
	latencies := make([]time.Duration, count)
	var running sync.WaitGroup
	begin()
	for worker := range workers {
		running.Go(func() {
			for n := worker; n < count; n += workers {
				start := time.Now()
				operation(worker, n)
				latencies[n] = time.Since(start)
			}
		})
	}
	running.Wait()
	return latencies
}

// startConsumer consumes in the background, and returns a function that waits for the last ack.
func startConsumer(node, total, batch int, handle func([]byte)) (wait func()) {
	var running sync.WaitGroup
	consumer := connect(node)
	consumer.bind(true)
	running.Go(func() { consumer.consume(total, batch, handle) })
	return running.Wait
}

// commit sends an atomic batch, and returns its last sequence. As in the stock batch publishers,
// the first message carries the guard and waits for an answer.
func commit(c client, id, length int, guard []field, subject func(int) string) int {
	header := func(position int) []field {
		fields := []field{{"Nats-Batch-Id", "b" + strconv.Itoa(id)}, {"Nats-Batch-Sequence", strconv.Itoa(position)}}
		if position == 1 {
			return append(fields, guard...)
		}
		return fields
	}
	if length > 1 {
		checkEmpty(c.request(subject(1), header(1)))
	}
	for position := 2; position < length; position++ {
		c.send(subject(position), header(position))
	}
	answer := c.request(subject(length), append(header(length), field{"Nats-Batch-Commit", "1"}))
	var ack struct{ Seq, Count int }
	common.Must(0, json.Unmarshal(answer, &ack))
	if ack.Seq == 0 || ack.Count != length {
		log.Fatalf("a batch of %d was refused: %s", length, answer)
	}
	return ack.Seq
}

// service publishes each message with an id to a new subject, while a consumer keeps up.
func service() []time.Duration {
	clients := connectMany()
	defer startConsumer(0, *operations, pullBatch, checkPayload)()
	return timeEach(*operations, len(clients), func(worker, n int) {
		id := strconv.Itoa(n)
		clients[worker].publish(streamName+".order."+id, id)
	})
}

// events has each client append guarded batches to its own subjects, while a consumer keeps up.
func events() []time.Duration {
	clients := connectMany()
	lastSeq := make([]int, len(clients))
	defer startConsumer(0, eventsLength**operations, pullBatch, checkPayload)()
	return timeEach(*operations, len(clients), func(worker, n int) {
		prefix := fmt.Sprintf("%s.%d.", streamName, worker)
		guard := []field{
			{"Nats-Expected-Last-Subject-Sequence", strconv.Itoa(lastSeq[worker])},
			{"Nats-Expected-Last-Subject-Sequence-Subject", prefix + "*"},
		}
		lastSeq[worker] = commit(clients[worker], n, eventsLength, guard, func(position int) string {
			return prefix + strconv.Itoa(position)
		})
	})
}

func queue() []time.Duration {
	clients := connectMany()
	for _, c := range clients {
		c.bind(true)
	}
	return timeEach(*operations, len(clients), func(worker, _ int) { clients[worker].work(checkPayload) })
}

func publishInTurn() []time.Duration {
	c := connect(0)
	return timeEach(*operations, 1, func(_, n int) { c.publish(subject(n), "") })
}

func publishInWindow(window int, subject func(int) string) []time.Duration {
	c := connect(0)
	sentAt, latencies := make([]time.Time, *operations), make([]time.Duration, 0, *operations)
	begin()
	for sent := 0; len(latencies) < *operations; {
		if sent < *operations && sent-len(latencies) < window {
			sentAt[sent] = time.Now()
			c.publishAsync(subject(sent), sent)
			sent++
		} else {
			latencies = append(latencies, time.Since(sentAt[c.nextAck()]))
		}
	}
	return latencies
}

// pipeline times one message at a time, from its publish to its delivery on another node.
func pipeline() []time.Duration {
	c, deliveredAt := connect(0), make(chan time.Time, 1)
	defer startConsumer(1, *operations, *operations, func(body []byte) {
		checkPayload(body)
		deliveredAt <- time.Now()
	})()
	latencies := make([]time.Duration, *operations)
	begin()
	for n := range latencies {
		start := time.Now()
		c.publish(subject(n), "")
		latencies[n] = (<-deliveredAt).Sub(start)
	}
	return latencies
}

func get() []time.Duration {
	c := connect(0)
	c.bind(false)
	return timeEach(*operations, 1, func(_, n int) { checkPayload(c.get(subject(n))) })
}

// request is core request and reply, with the responder on another node.
func request() []time.Duration {
	c, responder := connect(0), connect(1)
	responder.subscribe("echo")
	go func() {
		for {
			responder.echo()
		}
	}()
	return timeEach(*operations, 1, func(_, _ int) { checkPayload(c.request("echo", nil)) })
}

// atomic commits one batch at a time. Its rate counts messages, and its latencies are of batches.
func atomic() []time.Duration {
	c, full := connect(0), *batchLength
	return timeEach((*operations+full-1)/full, 1, func(_, n int) {
		commit(c, n, min(full, *operations-n*full), nil, subject)
	})
}

func consume() []time.Duration {
	c := connect(1)
	c.bind(true)
	begin()
	c.consume(*operations, pullBatch, checkPayload)
	return nil
}

// broadcast has every subscriber receive every message. Its rate counts the messages published.
func broadcast(subscribers []client) []time.Duration {
	c, unread := connect(0), make(chan int, stepsAhead-1)
	step := max(1, min(stepMessages, stepBytes/len(payload)))
	for _, subscriber := range subscribers {
		subscriber.subscribe(streamName + ".*")
	}
	begin()
	go func() {
		for first := 0; first < *operations; first += step {
			count := min(step, *operations-first)
			unread <- count
			for n := range count {
				c.send(subject(first+n), nil)
			}
			c.flush()
		}
		close(unread)
	}()
	for count := range unread {
		for _, subscriber := range subscribers {
			for range count {
				checkPayload(subscriber.receive())
			}
		}
	}
	// A socket that is collected is closed, and the server may then drop what it has not yet read.
	runtime.KeepAlive(c)
	return nil
}
