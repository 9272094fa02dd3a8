// Preloaded under proxy-only. It covers what NODE_USE_ENV_PROXY does not: an older Node, and a program's own agents.
/* global Headers, require */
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
    .once("connect", (answer, socket) => {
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

function connectForFetch(proxy, { protocol, hostname, port }, done) {
  const net = require("net");
  const secure = protocol === "https:";
  const host = hostname.replace(/^\[|\]$/g, "");
  const connected = (error, socket) => {
    if (error || !secure) return done(error, socket);
    const servername = net.isIP(host) ? undefined : host;
    settle(require("tls").connect({ socket, host, servername }), "secureConnect", done);
  };
  port ||= secure ? 443 : 80;
  if (isDirect(host, proxy)) settle(net.connect(port, host), "connect", connected);
  else tunnel(proxy, host, port, connected);
}

function settle(socket, event, done) {
  socket.once("error", done).once(event, () => done(null, socket.off("error", done)));
}

// Loading fetch's library takes tens of milliseconds, so that waits for the first call.
function routeFetch(proxy) {
  const { fetch } = globalThis;
  const key = Symbol.for("undici.globalDispatcher.1");
  let routed = false;
  globalThis.fetch = (...request) => {
    if (!routed) {
      routed = true;
      new Headers();
      const Agent = globalThis[key]?.constructor;
      // A program's own proxy agent stays.
      if (Agent?.name.endsWith("Agent") && !Agent.name.includes("Proxy")) {
        globalThis[key] = new Agent({ connect: (target, done) => connectForFetch(proxy, target, done) });
      }
    }
    return fetch(...request);
  };
}

if (process.env.https_proxy) {
  const proxy = new URL(process.env.https_proxy);
  routeAgents(proxy);
  unwrapRequests(proxy);
  if (!hasOwnSupport && globalThis.fetch) routeFetch(proxy);
}
