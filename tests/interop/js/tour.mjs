// Uses one part of JetStream through nats.js, and prints what it sees.
// Usage: node tour.mjs URL stream|kv|copies|objects REPLICAS
import { AckPolicy, jetstream, jetstreamManager } from "@nats-io/jetstream";
import { Kvm } from "@nats-io/kv";
import { Objm } from "@nats-io/obj";
import { connect } from "@nats-io/transport-node";

const [url, part, count] = process.argv.slice(2);
const replicas = Number(count);
const say = (...words) => console.log(words.join(" "));

async function* take(count, items) {
  for await (const item of items) {
    yield item;
    if (--count === 0) return;
  }
}

async function stream(nc) {
  const js = jetstream(nc);
  const manager = await jetstreamManager(nc);
  await manager.streams.add({ name: "ORDERS", subjects: ["orders.*"], num_replicas: replicas });
  for (const item of ["tea", "milk", "tea", "jam"]) {
    const ack = await js.publish(`orders.${item}`, item, { msgID: item });
    say("stored", ack.seq, ack.duplicate);
  }
  say("last", (await manager.streams.getMessage("ORDERS", { last_by_subj: "orders.milk" })).string());

  await manager.consumers.add("ORDERS", { durable_name: "packer", ack_policy: AckPolicy.Explicit });
  const packer = await js.consumers.get("ORDERS", "packer");
  await nc.request((await packer.next()).msg.reply, "-NAK");
  for await (const message of take(3, await packer.consume())) {
    say("pulled", message.string(), message.info.deliveryCount);
    await message.ackAck();
  }
  say("floor", (await packer.info()).ack_floor.stream_seq);

  const ordered = await js.consumers.get("ORDERS", { filter_subjects: ["orders.tea", "orders.jam"] });
  for await (const message of await ordered.fetch({ max_messages: 2 })) {
    say("ordered", message.string());
  }
}

async function kv(nc) {
  const prices = await new Kvm(nc).create("prices", { history: 2, replicas });
  const first = await prices.create("tea", "1");
  await prices.update("tea", "2", first);
  say("stale", await prices.update("tea", "9", first).catch((error) => error.code === 10071));
  await prices.put("tea", "3");
  for await (const entry of await prices.history({ key: "tea" })) {
    say("history", entry.revision, entry.string());
  }

  const watcher = await prices.watch({ include: "updates" });
  await prices.put("jam", "4");
  await prices.put("milk", "5");
  await prices.purge("tea");
  for await (const entry of take(3, watcher)) {
    say("watched", entry.key, entry.operation === "PUT");
  }
  const keys = [];
  for await (const key of await prices.keys()) keys.push(key);
  say("keys", ...keys.sort());
  say("get", (await prices.get("jam")).string());
}

// Sources and mirrors a bucket, one of whose keys expires.
async function copies(nc) {
  const buckets = new Kvm(nc);
  const shop = await buckets.create("shop", { replicas, markerTTL: 60_000 });
  const subject_transforms = [{ src: "$KV.shop.>", dest: "$KV.all.>" }];
  const manager = await jetstreamManager(nc);
  const all = await buckets.create("all", { replicas });
  await manager.streams.update("KV_all", { sources: [{ name: "KV_shop", subject_transforms }] });
  await buckets.create("spare", { replicas, mirror: { name: "shop" } });
  const watcher = await all.watch({ include: "updates" });
  await shop.put("tea", "1");
  for await (const entry of take(1, watcher)) say("sourced", entry.key);
  const message = await (await jetstream(nc).consumers.get("KV_spare")).next();
  say("mirrored", message.subject, message.seq);

  const expiry = await shop.watch({ key: "offer", include: "updates" });
  await shop.create("offer", "2", "1s");
  const operations = [];
  for await (const entry of take(2, expiry)) operations.push(entry.operation);
  say("expired", operations[1] === "PURGE");
}

async function objects(nc) {
  const files = await new Objm(nc).create("files", { replicas });
  const big = Buffer.from("0123456789".repeat(500_000));
  await files.putBlob({ name: "big" }, Buffer.from("to be replaced"));
  say("size", (await files.putBlob({ name: "big" }, big)).size);
  await files.putBlob({ name: "small" }, Buffer.from("note"));
  say("equal", big.equals(await files.getBlob("big")));
  await files.delete("big");
  for (const info of await files.list()) say("listed", info.name);
}

const nc = await connect({ servers: url });
await { stream, kv, copies, objects }[part](nc);
await nc.close();
