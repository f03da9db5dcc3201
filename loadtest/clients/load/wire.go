package main

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"
	"strings"

	"jetray/clients/common"
)

const (
	readBufferBytes  = 256 << 10
	writeBufferBytes = 64 << 10
	pullSubject      = "$JS.API.CONSUMER.MSG.NEXT." + streamName + "." + consumerName
)

var (
	ackBody  = []byte("+ACK")
	fetchOne = []byte(`{"batch":1,"expires":30000000000}`)
)

// A wire is a client that writes the protocol itself. It has no goroutines, locks or timers, so it
// leaves the machine's CPU to the broker.
type wire struct {
	socket   net.Conn
	in       *bufio.Reader
	out      *bufio.Writer
	inbox    string // the prefix of reply subjects
	requests int

	// The last message that was read.
	subject, reply, content []byte
}

func dialWire(url string) *wire {
	socket := common.Must(net.Dial("tcp", strings.TrimPrefix(url, "nats://")))
	w := &wire{socket: socket, inbox: fmt.Sprintf("_INBOX.%08x.", rand.Uint32())}
	w.in, w.out = bufio.NewReaderSize(w, readBufferBytes), bufio.NewWriterSize(socket, writeBufferBytes)
	w.out.WriteString(`CONNECT {"verbose":false,"protocol":1,"headers":true,"no_responders":true}` + "\r\n")
	w.subscribe(w.inbox + "*")
	return w
}

// Read fills the read buffer. It first sends what was written, since the read may wait for the answer.
func (w *wire) Read(buffer []byte) (int, error) {
	w.flush()
	return w.socket.Read(buffer)
}

func (w *wire) flush() { common.Must(0, w.out.Flush()) }

func (w *wire) write(subject, reply string, header []field, body []byte) {
	if reply != "" {
		reply += " "
	}
	if len(header) == 0 {
		w.out.WriteString("PUB " + subject + " " + reply + strconv.Itoa(len(body)) + "\r\n")
	} else {
		block := append(make([]byte, 0, 256), "NATS/1.0\r\n"...)
		for _, each := range header {
			block = append(block, each.name+": "+each.value+"\r\n"...)
		}
		block = append(block, "\r\n"...)
		fmt.Fprintf(w.out, "HPUB %s %s%d %d\r\n%s", subject, reply, len(block), len(block)+len(body), block)
	}
	w.out.Write(body)
	w.out.WriteString("\r\n")
}

// readLine returns the words of the next protocol line.
func (w *wire) readLine() [][]byte {
	line := common.Must(w.in.ReadSlice('\n'))
	if bytes.HasPrefix(line, []byte("-ERR")) {
		log.Fatalf("the server said %s", line)
	} else if bytes.HasPrefix(line, []byte("PING")) {
		w.out.WriteString("PONG\r\n")
	}
	return bytes.Fields(line)
}

func (w *wire) receive() []byte {
	words := w.readLine()
	for !bytes.HasSuffix(words[0], []byte("MSG")) {
		words = w.readLine()
	}
	popSize := func() (size int) {
		size, words = common.Must(strconv.Atoi(string(words[len(words)-1]))), words[:len(words)-1]
		return size
	}
	total, headerSize := popSize(), 0
	if words[0][0] == 'H' {
		headerSize = popSize()
	}
	w.subject, w.reply = append(w.subject[:0], words[1]...), w.reply[:0]
	if len(words) == 4 {
		w.reply = append(w.reply, words[3]...)
	}
	w.content = slices.Grow(w.content[:0], total+2)[:total+2]
	common.Must(io.ReadFull(w.in, w.content))
	if bytes.HasPrefix(w.content[:headerSize], []byte("NATS/1.0 ")) {
		log.Fatalf("expected a message, and got the status %q", w.content[:headerSize])
	}
	return w.content[headerSize:total]
}

// newInbox returns a reply subject that has not been used, as a stock client has for each request.
func (w *wire) newInbox() string {
	w.requests++
	return w.inbox + strconv.Itoa(w.requests)
}

func (w *wire) call(subject string, header []field, body []byte) []byte {
	inbox := w.newInbox()
	w.write(subject, inbox, header, body)
	answer := w.receive()
	if string(w.subject) != inbox {
		log.Fatalf("expected an answer on %s, and got a message on %s", inbox, w.subject)
	}
	return answer
}

func (w *wire) send(subject string, header []field) {
	w.write(subject, "", withTrace(header), payload)
}

func (w *wire) request(subject string, header []field) []byte {
	return w.call(subject, withTrace(header), payload)
}

func (w *wire) subscribe(subject string) {
	w.requests++
	fmt.Fprintf(w.out, "SUB %s %d\r\nPING\r\n", subject, w.requests)
	for string(w.readLine()[0]) != "PONG" {
	}
}

func (w *wire) echo() {
	body := w.receive()
	w.write(string(w.reply), "", withTrace(nil), body)
}

func (w *wire) publish(subject, id string) {
	var header []field
	if id != "" {
		header = []field{{"Nats-Msg-Id", id}}
	}
	checkAck(w.request(subject, header))
}

func (w *wire) publishAsync(subject string, n int) {
	w.write(subject, w.inbox+strconv.Itoa(n), withTrace(nil), payload)
}

func (w *wire) nextAck() int {
	checkAck(w.receive())
	return common.Must(strconv.Atoi(string(w.subject[len(w.inbox):])))
}

func (w *wire) get(subject string) []byte {
	return w.call("$JS.API.DIRECT.GET."+streamName+"."+subject, nil, nil)
}

func (w *wire) bind(bool) {}

// consume keeps between one and two batches asked for.
func (w *wire) consume(total, batch int, handle func([]byte)) {
	inbox, pull := w.newInbox(), fmt.Appendf(nil, `{"batch":%d}`, batch)
	for handled, asked := 0, 0; handled < total; {
		for ; asked < total && asked-handled <= batch; asked += batch {
			w.write(pullSubject, inbox, nil, pull)
		}
		handle(w.receive())
		if handled++; handled < total {
			w.write(string(w.reply), "", nil, ackBody)
		}
	}
	checkEmpty(w.call(string(w.reply), nil, ackBody))
}

func (w *wire) work(handle func([]byte)) {
	w.write(pullSubject, w.newInbox(), nil, fetchOne)
	handle(w.receive())
	checkEmpty(w.call(string(w.reply), nil, ackBody))
}
