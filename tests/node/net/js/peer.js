// A js-libp2p peer on loopback. It prints one line of JSON.
//   node peer.js listen                 prints its port, then echoes streams until stdin closes
//   node peer.js dial MULTIADDR BYTES   pings, identifies, and has random bytes echoed
import { randomBytes } from 'node:crypto'
import { once } from 'node:events'
import { noise } from '@chainsafe/libp2p-noise'
import { yamux } from '@chainsafe/libp2p-yamux'
import { identify } from '@libp2p/identify'
import { ping } from '@libp2p/ping'
import { tcp } from '@libp2p/tcp'
import { multiaddr } from '@multiformats/multiaddr'
import { createLibp2p } from 'libp2p'

const ECHO = '/test/echo/1'

// js-libp2p needs this, and Node has it only from version 22.
Promise.withResolvers ??= function () {
  let resolve, reject
  const promise = new Promise((...settlers) => ([resolve, reject] = settlers))
  return { promise, resolve, reject }
}

async function listen(node) {
  await node.handle(ECHO, ({ stream }) => stream.sink(stream.source))
  console.log(JSON.stringify({ port: node.getMultiaddrs()[0].toOptions().port, id: node.peerId.toString() }))
  await once(process.stdin.resume(), 'end')
}

async function dial(node, address, size) {
  const connection = await node.dial(address)
  const milliseconds = await node.services.ping.ping(address)
  const { peerId, protocols } = await node.services.identify.identify(connection)
  const stream = await connection.newStream(ECHO)
  const sent = randomBytes(size)
  const received = []
  const receive = async () => {
    for await (const piece of stream.source) received.push(piece.subarray())
  }
  await Promise.all([stream.sink([sent]), receive()])
  const echoed = Buffer.concat(received).equals(sent)
  console.log(JSON.stringify({ milliseconds, id: peerId.toString(), protocols, echoed }))
}

const [role, address, size] = process.argv.slice(2)
const node = await createLibp2p({
  addresses: { listen: role === 'listen' ? ['/ip4/127.0.0.1/tcp/0'] : [] },
  transports: [tcp()],
  connectionEncrypters: [noise()],
  streamMuxers: [yamux()],
  services: { ping: ping(), identify: identify({ runOnConnectionOpen: false }) }
})
await (role === 'listen' ? listen(node) : dial(node, multiaddr(address), Number(size)))
await node.stop()
