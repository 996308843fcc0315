package cnistate

// MTUFile exists while the agent takes running pods from one MTU to another. It holds a
// JSON list of every MTU in that change, so that a later agent can finish it. Meanwhile
// the plugin leaves the bridge's MTU to the agent.
const MTUFile = AttachmentDir + "/.mtu"
