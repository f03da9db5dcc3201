"""What becomes of a message after its delivery. Start with `handler.py`.

The path of an ack, with what a message group adds in brackets:

1. A client publishes `+ACK` to the delivery's reply subject (`ack_format.py`). Its gateway sends
   that to the consumer's leader, in a `wire.gateway.Acks`.
2. `Consumer.on_gateway_message` and `ConsumerLeader.on_gateway_message` pass it to
   `AckHandler.queue_acks`. [The handler is a `GroupAckHandler`, in `groups/ack_handler.py`.]
3. At the end of the loop turn, `ConsumerLeader.flush` calls `AckHandler.handle_queued_acks`. Plain
   acks take `_fast_path`, and anything else `_handle_one_by_one`. [An ack that would overtake an
   earlier message of its key is ignored. `GroupAckHandler` has the rules for late acks.]
4. `AckHandler._acknowledge` drops the message from the leader's queues [`KeyQueues.finish` makes
   its key ready again], and proposes the `Ack` command. That changes the speculative state at once.
   If the ack has a reply subject, that goes into the outbox's `Confirmations`.
5. Still in that `flush`, the dispatcher uses the room that the ack has made [`GroupDispatcher`
   fetches the key's next message, and leases it when that has come]. Then `LeaderContext.flush`
   proposes the turn's commands as one Raft entry.
6. When the entry commits, every replica applies it in `Consumer.apply`. On the leader,
   `LeaderContext.on_applied` then sends the deliveries that waited for it.
7. `AckForwarder.flush` tells a WorkQueue or an interest stream's leader, and waits until that has
   committed the removal. Then, or at once on a limits stream, it sends the confirmations.
"""
