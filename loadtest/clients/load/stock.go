package main

import (
	"context"
	"log"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"jetray/clients/common"
)

const timeout = 30 * time.Second

var ctx = context.Background()

// A stock is a client that uses nats.go.
type stock struct {
	nc           *nats.Conn
	js           jetstream.JetStream
	stream       jetstream.Stream
	consumer     jetstream.Consumer
	subscription *nats.Subscription
	acked        chan int
}

func dialStock(url string) *stock {
	nc := common.Must(nats.Connect(url, nats.NoReconnect()))
	js := common.Must(jetstream.New(nc, jetstream.WithDefaultTimeout(timeout)))
	return &stock{nc: nc, js: js, acked: make(chan int, window)}
}

func newMessage(subject string, header []field, body []byte) *nats.Msg {
	message := &nats.Msg{Subject: subject, Data: body}
	for _, each := range withTrace(header) {
		if message.Header == nil {
			message.Header = nats.Header{}
		}
		message.Header.Set(each.name, each.value)
	}
	return message
}

func (s *stock) send(subject string, header []field) {
	common.Must(0, s.nc.PublishMsg(newMessage(subject, header, payload)))
}

// flush has nothing to do: nats.go sends its buffer by itself.
func (s *stock) flush() {}

func (s *stock) request(subject string, header []field) []byte {
	return common.Must(s.nc.RequestMsg(newMessage(subject, header, payload), timeout)).Data
}

func (s *stock) subscribe(subject string) {
	s.subscription = common.Must(s.nc.SubscribeSync(subject))
	common.Must(0, s.nc.Flush())
}

func (s *stock) receive() []byte {
	return common.Must(s.subscription.NextMsg(timeout)).Data
}

func (s *stock) echo() {
	request := common.Must(s.subscription.NextMsgWithContext(ctx))
	common.Must(0, request.RespondMsg(newMessage("", nil, request.Data)))
}

func (s *stock) publish(subject, id string) {
	common.Must(s.js.PublishMsg(ctx, newMessage(subject, nil, payload), jetstream.WithMsgID(id)))
}

func (s *stock) publishAsync(subject string, n int) {
	ack := common.Must(s.js.PublishMsgAsync(newMessage(subject, nil, payload)))
	go func() {
		select {
		case <-ack.Ok():
			s.acked <- n
		case err := <-ack.Err():
			log.Fatal("a publish was refused: ", err)
		}
	}()
}

func (s *stock) nextAck() int { return <-s.acked }

func (s *stock) get(subject string) []byte {
	return common.Must(s.stream.GetLastMsgForSubject(ctx, subject)).Data
}

func (s *stock) bind(withConsumer bool) {
	s.stream = common.Must(s.js.Stream(ctx, streamName))
	if withConsumer {
		s.consumer = common.Must(s.stream.Consumer(ctx, consumerName))
	}
}

func (s *stock) consume(total, batch int, handle func([]byte)) {
	handled, done := 0, make(chan struct{})
	consuming := common.Must(s.consumer.Consume(func(message jetstream.Msg) {
		handle(message.Data())
		if handled++; handled != total {
			common.Must(0, message.Ack())
			return
		}
		common.Must(0, message.DoubleAck(ctx))
		close(done)
	}, jetstream.PullMaxMessages(batch)))
	<-done
	consuming.Stop()
}

func (s *stock) work(handle func([]byte)) {
	job := common.Must(s.consumer.Next())
	handle(job.Data())
	common.Must(0, job.DoubleAck(ctx))
}
