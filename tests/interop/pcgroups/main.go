// Command pcgroups runs one of orbit.go's partitioned consumer groups while its members change.
// It prints how many messages were handled, how many came before an earlier one of their key, and
// who handled any. Usage: pcgroups URL static|elastic REPLICAS
package main

import (
	"context"
	"fmt"
	"log"
	"maps"
	"os"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/synadia-io/orbit.go/pcgroups"
)

const (
	keys       = 12
	partitions = 4
	patience   = 30 * time.Second
)

var (
	ctx      = context.Background()
	replicas = must(strconv.Atoi(os.Args[3]))
	settings = jetstream.ConsumerConfig{
		AckPolicy: jetstream.AckExplicitPolicy, AckWait: time.Second, MaxAckPending: 1,
	}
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

// ledger counts a message once, though a member that leaves may make it come again.
type ledger struct {
	sync.Mutex
	js       jetstream.JetStream
	rounds   int
	next     map[string]int
	handled  int
	early    int
	handlers map[string]bool
}

func (l *ledger) handler(name string) func(jetstream.Msg) {
	return func(message jetstream.Msg) {
		l.Lock()
		defer l.Unlock()
		key, round := message.Subject(), must(strconv.Atoi(string(message.Data())))
		if round > l.next[key] {
			l.early++
		}
		if round >= l.next[key] {
			l.next[key] = round + 1
			l.handled++
			l.handlers[name] = true
		}
		check(message.Ack())
	}
}

// flowUntil publishes until each of these has handled a message, and then waits for the rest.
func (l *ledger) flowUntil(names ...string) {
	for deadline := time.Now().Add(patience); ; time.Sleep(20 * time.Millisecond) {
		l.Lock()
		idle := slices.ContainsFunc(names, func(name string) bool { return !l.handlers[name] })
		backlog := l.rounds*keys - l.handled
		l.Unlock()
		switch {
		case !idle && backlog == 0:
			return
		case time.Now().After(deadline):
			log.Panicf("waiting for %v: %d unhandled, handlers %v", names, backlog, l.handlers)
		case idle && backlog < 5*keys:
			l.publishRound()
		}
	}
}

func (l *ledger) publishRound() {
	for key := range keys {
		must(l.js.Publish(ctx, fmt.Sprint("orders.", key), fmt.Append(nil, l.rounds)))
	}
	l.rounds++
}

func leave(member pcgroups.ConsumerGroupConsumeContext) {
	member.Stop()
	check(<-member.Done())
}

// static has fixed members, so what changes is which instance of a member is pinned.
func static(js jetstream.JetStream, l *ledger) {
	must(js.CreateStream(ctx, jetstream.StreamConfig{
		Name: "ORDERS", Subjects: []string{"orders.*"}, Replicas: replicas,
		SubjectTransform: &jetstream.SubjectTransformConfig{
			Source:      "orders.*",
			Destination: fmt.Sprintf("{{partition(%d,1)}}.orders.{{wildcard(1)}}", partitions),
		},
	}))
	must(pcgroups.CreateStatic(ctx, js, "ORDERS", "g", partitions, nil, []string{"a", "b"}, nil))
	join := func(member, name string) pcgroups.ConsumerGroupConsumeContext {
		return must(pcgroups.StaticConsume(ctx, js, "ORDERS", "g", member, l.handler(name), settings))
	}
	first := join("a", "a1")
	join("b", "b1")
	l.flowUntil("a1", "b1")

	join("a", "a2")
	l.publishRound()
	leave(first)
	l.flowUntil("a2")

	join("b", "b2")
	for tries := 0; tries < 20 && !l.hasHandled("b2"); tries++ {
		check(pcgroups.StaticMemberStepDown(ctx, js, "ORDERS", "g", "b"))
		l.publishRound()
		l.flowUntil()
	}
}

func (l *ledger) hasHandled(name string) bool {
	l.Lock()
	defer l.Unlock()
	return l.handlers[name]
}

func elastic(js jetstream.JetStream, l *ledger) {
	must(js.CreateStream(ctx, jetstream.StreamConfig{
		Name: "ORDERS", Subjects: []string{"orders.*"}, Replicas: replicas,
	}))
	filters := []pcgroups.PartitioningFilter{{Filter: "orders.*", PartitioningWildcards: []int{1}}}
	must(pcgroups.CreateElastic(ctx, js, "ORDERS", "g", partitions, filters, -1, -1))
	// The library makes this the inactive threshold too, and a member whose consumer has expired
	// never joins again. So it must outlast a pause of a busy machine.
	settings.AckWait = 5 * time.Second
	for _, name := range []string{"a", "b", "c"} {
		must(pcgroups.ElasticConsume(ctx, js, "ORDERS", "g", name, l.handler(name), settings))
	}
	must(pcgroups.AddMembers(ctx, js, "ORDERS", "g", []string{"a"}))
	l.flowUntil("a")

	l.publishRound()
	must(pcgroups.AddMembers(ctx, js, "ORDERS", "g", []string{"b", "c"}))
	l.flowUntil("b", "c")

	l.publishRound()
	must(pcgroups.DeleteMembers(ctx, js, "ORDERS", "g", []string{"a"}))
	for range 3 {
		l.publishRound()
		l.flowUntil()
	}
}

func main() {
	nc := must(nats.Connect(os.Args[1]))
	defer nc.Close()
	js := must(jetstream.New(nc))
	l := &ledger{js: js, next: map[string]int{}, handlers: map[string]bool{}}
	kinds := map[string]func(jetstream.JetStream, *ledger){"static": static, "elastic": elastic}
	kinds[os.Args[2]](js, l)
	l.Lock()
	fmt.Println("unhandled", l.rounds*keys-l.handled)
	fmt.Println("early", l.early)
	fmt.Println("handlers", slices.Sorted(maps.Keys(l.handlers)))
}
