// Command load puts one workload on streams and consumers that already exist, and checks every
// reply. It connects, prints "ready", and waits for a line on its standard input. Then it runs, and
// prints one line of JSON.
package main

import (
	"bytes"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"strings"
	"time"

	"jetray/clients/common"
)

var (
	workload    = flag.String("workload", "async", "one of those in workloads.go")
	library     = flag.String("client", "wire", "wire or nats.go")
	operations  = flag.Int("messages", 1000, "operations in all")
	connections = flag.Int("clients", 32, "connections, in a workload that has many")
	subjects    = flag.Int("subjects", 100, "subjects or streams that take the messages in turn")
	batchLength = flag.Int("batch", 100, "messages in a batch of the atomic workload")
	traced      = flag.Bool("trace-header", false, "add a traceparent header to every publish")

	payload []byte
	began   time.Time
)

// A field is one header of a message.
type field struct{ name, value string }

// A client is one connection, for one goroutine at a time. Any error or refusal ends the program.
// The bytes that a method returns are valid until the next call.
type client interface {
	// send publishes the payload with no reply subject. It may stay in a buffer until flush is
	// called, or until the client waits for a message.
	send(subject string, header []field)
	flush()
	// request publishes the payload, and returns the answer.
	request(subject string, header []field) []byte
	// subscribe returns once the server has the subscription, whose messages receive returns.
	subscribe(subject string)
	receive() []byte
	// echo answers the subscription's next message with its own body.
	echo()

	// publish stores the payload and waits for the ack. An empty id is no message id.
	publish(subject, id string)
	// publishAsync stores the payload. nextAck returns the n of a message that has been acked.
	publishAsync(subject string, n int)
	nextAck() int
	// get reads the last message of a subject with a direct get.
	get(subject string) []byte

	// bind looks up the stream and its consumer, if the client needs to before it uses them.
	bind(withConsumer bool)
	// consume pulls in batches, and handles and acks total messages. The last ack is confirmed.
	consume(total, batch int, handle func(body []byte))
	// work fetches one message, handles it, and has its ack confirmed.
	work(handle func(body []byte))
}

// connect opens a connection to a node. The nodes are numbered from 0, around and around.
func connect(node int) client {
	urls := strings.Split(*common.URL, ",")
	switch url := urls[node%len(urls)]; *library {
	case "wire":
		return dialWire(url)
	case "nats.go":
		return dialStock(url)
	}
	log.Fatalf("-client is wire or nats.go, not %q", *library)
	return nil
}

// withTrace adds a new W3C trace context to a header, if -trace-header asks for one.
func withTrace(header []field) []field {
	if !*traced {
		return header
	}
	context := fmt.Sprintf("00-%016x%016x-%016x-01", rand.Uint64(), rand.Uint64(), rand.Uint64())
	return append(header, field{"traceparent", context})
}

func checkPayload(body []byte) {
	if !bytes.Equal(body, payload) {
		log.Fatalf("expected the payload, and got %.200q", body)
	}
}

func checkAck(body []byte) {
	if !bytes.Contains(body, []byte(`"seq":`)) || bytes.Contains(body, []byte(`"error"`)) {
		log.Fatalf("a publish was refused: %s", body)
	}
}

func checkEmpty(body []byte) {
	if len(body) > 0 {
		log.Fatalf("expected an empty answer, and got %.200q", body)
	}
}

// begin says that the connections are ready, and starts the clock when it is told to.
func begin() {
	fmt.Println("ready")
	common.Must(fmt.Scanln())
	began = time.Now()
}

func main() {
	flag.Parse()
	run, known := workloads[*workload]
	if !known {
		log.Fatalf("there is no workload %q", *workload)
	}
	payload = bytes.Repeat([]byte{'x'}, *common.Size)
	latencies := run()
	common.ReportRate(*operations, time.Since(began), latencies)
}
