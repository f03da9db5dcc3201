// Stock clients that load a cluster, and write what they saw to standard output, an event a line.
//
// SIGUSR1 stops the writers, so that the queues can drain, and SIGTERM stops the rest. With -dump
// it prints one stream's messages instead.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"os/signal"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const patience = 2 * time.Second // for one reply

var (
	servers = flag.String("servers", "", "URLs, with commas between")
	seed    = flag.Uint64("seed", 0, "of the clients' choices")
	pause   = flag.Duration("pause", 100*time.Millisecond, "between a writer's operations, on average")
	groups  = flag.Bool("groups", true, "load the message groups too")
	dump    = flag.String("dump", "", "print this stream's messages, as its leader has them")
	direct  = flag.Bool("direct", true, "whether the leader answers direct gets")
)

// A client does one thing at a time, on a connection of its own.
type client struct {
	name   string
	js     jetstream.JetStream
	random *rand.Rand
	made   int
}

func connect(name string, number int) *client {
	urls := strings.Split(*servers, ",")
	first := number % len(urls)
	conn, err := nats.Connect(
		strings.Join(append(urls[first:], urls[:first]...), ","),
		nats.DontRandomize(), nats.RetryOnFailedConnect(true), nats.MaxReconnects(-1),
		nats.ReconnectWait(200*time.Millisecond), nats.Timeout(time.Second),
		nats.PingInterval(time.Second), nats.ReconnectBufSize(-1),
		nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {}),
	)
	if err != nil {
		log.Fatal(err)
	}
	js, err := jetstream.New(conn, jetstream.WithDefaultTimeout(patience))
	if err != nil {
		log.Fatal(err)
	}
	return &client{name: name, js: js, random: rand.New(rand.NewPCG(*seed, uint64(number)))}
}

func (c *client) newID() string {
	c.made++
	return fmt.Sprintf("%s-%d", c.name, c.made)
}

func (c *client) rest() {
	time.Sleep(time.Duration(c.random.Int64N(int64(2 * *pause))))
}

func main() {
	flag.Parse()
	if *dump != "" {
		if err := connect("dump", 0).dump(*dump); err != nil {
			log.Fatal(err)
		}
		return
	}
	reading, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	writing, stop := signal.NotifyContext(reading, syscall.SIGUSR1)
	defer stop()

	var running sync.WaitGroup
	started := 0
	start := func(ctx context.Context, name string, count int, step func(*client)) {
		for i := range count {
			c := connect(fmt.Sprint(name, i), started)
			started++
			running.Go(func() {
				for ctx.Err() == nil {
					step(c)
				}
			})
		}
	}
	start(writing, "log", 2, (*client).appendToLog)
	start(writing, "batch", 2, (*client).appendBatch)
	start(writing, "kv", 3, (*client).compareAndSet)
	start(writing, "job", 1, (*client).addJob)
	start(reading, "worker", 3, (*client).workOnJob)
	start(reading, "tail", 1, newTail("LOG").follow)
	if *groups {
		start(writing, "order", 1, (*client).addOrder)
		start(reading, "member", 4, (*client).workOnOrder)
		start(writing, "payment", 1, (*client).addPayment)
		start(reading, "totals", 1, newTail("TOTALS").follow)
	}
	running.Wait()
}
