// Preloaded under proxy-only. It covers what NODE_USE_ENV_PROXY does not: an older Node, and a program's
// own agents and sockets.
/* global require */
"use strict";

const hasOwnSupport = process.allowedNodeEnvironmentFlags.has("--use-env-proxy");

function isDirect(host, proxy) {
  return host === proxy.hostname || /^((.*\.)?localhost|sandbox|127(\.\d+){3}|0\.0\.0\.0|\[?::1?\]?)$/.test(host);
}

function tunnel(proxy, host, port, done) {
  const path = host.includes(":") && !host.startsWith("[") ? `[${host}]:${port}` : `${host}:${port}`;
  const request = { host: proxy.hostname, port: proxy.port, method: "CONNECT", path, headers: { host: path } };
  require("http")
    .request({ ...request, agent: false })
    .once("error", done)
    .once("connect", (answer, socket, early) => {
      socket.unshift(early);
      if (answer.statusCode === 200) return done(null, socket);
      socket.destroy();
      const error = new Error(`the proxy answered ${answer.statusCode} ${answer.statusMessage}`);
      done(Object.assign(error, { code: "ERR_PROXY_TUNNEL" }));
    })
    .end();
}

function routeAgents(proxy) {
  for (const scheme of ["http", "https"]) {
    const { prototype } = require(scheme).Agent;
    const connect = prototype.createConnection;
    prototype.createConnection = function (options, done) {
      const isRouted = hasOwnSupport && options.proxyEnv;
      if (isRouted || !done || !options.host || options.socket || options.socketPath || isDirect(options.host, proxy)) {
        return connect.apply(this, arguments);
      }
      tunnel(proxy, options.host, options.port, (error, socket) => {
        if (error) return done(error);
        done(null, scheme === "http" ? socket : connect.call(this, { ...options, socket }));
      });
    };
  }
}

// axios and others address the proxy themselves, with a whole URL as the path. Such a request goes to its origin by
// the usual agent instead, so that the program does its own TLS and nothing is sent through the proxy twice.
function unwrapRequests(proxy) {
  const [http, https] = [require("http"), require("https")];
  const { request } = http;
  http.request = function (options, ...rest) {
    const [, origin, path] = /^(https?:\/\/[^/?]+)(\/.*)$/.exec(options?.path) ?? [];
    if (!origin || (options.hostname ?? options.host) !== proxy.hostname) return request.apply(this, arguments);
    const { protocol, hostname, port } = require("url").urlToHttpOptions(new URL(origin));
    const direct = { ...options, protocol, host: hostname, hostname, port, path };
    if (protocol === "http:") return request(direct, ...rest);
    const agent = [options.agents?.https, options.agent].find((each) => each?.protocol === protocol);
    return https.request({ ...direct, agent }, ...rest);
  };
}

// For all that has no such agent: undici's, an older Node's fetch, WebSockets, HTTP/2. A socket cannot be made to
// ask for a tunnel first, so it connects to a relay in this process. Its look-up waits until the tunnel is there.
function routeSockets(proxy) {
  const net = require("net");
  const { connect } = net.Socket.prototype;
  net.Socket.prototype.connect = function (...given) {
    const [first, second] = given.flat();
    const options = typeof first === "object" ? first : { port: first, host: second };
    const { host, port, path } = options ?? {};
    if (path || !host || typeof host !== "string" || isDirect(host, proxy)) return connect.apply(this, given);
    const relay = net.createServer({ allowHalfOpen: true }).listen({ port: 0, exclusive: true }).unref();
    this.once("close", () => relay.close());
    const lookup = (_name, _hints, found) =>
      tunnel(proxy, host, port, (error, far) => {
        if (error) return found(error);
        if (this.destroyed) return far.destroy();
        far.unref().on("error", (error) => this.destroy(error));
        relay.once("connection", (near) => {
          relay.close();
          join(this, near.unref(), far);
        });
        found(null, "127.0.0.1", 4);
      });
    const name = net.isIP(host) ? "localhost" : host;
    const toRelay = { ...options, host: name, port: relay.address().port, family: 4, lookup };
    return connect.call(this, toRelay, given.flat().find((each) => typeof each === "function"));
  };
}

// The relay's sockets keep the process alive only to send on what a closed socket wrote last.
function join(own, near, far) {
  const close = () => [near, far].forEach((socket) => socket.destroy());
  far.allowHalfOpen = true;
  near.on("error", close).pipe(far).pipe(near);
  own.once("close", () => {
    near.ref();
    require("stream").finished(far.ref(), { readable: false }, close);
  });
}

if (process.env.https_proxy) {
  const proxy = new URL(process.env.https_proxy);
  routeAgents(proxy);
  unwrapRequests(proxy);
  routeSockets(proxy);
}
