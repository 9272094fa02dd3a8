// Preloaded under proxy-only. It gives a Node that predates NODE_USE_ENV_PROXY the same behaviour.
/* global Headers, require */
"use strict";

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
      if (!done || !options.host || options.socket || options.socketPath || isDirect(options.host, proxy)) {
        return connect.apply(this, arguments);
      }
      tunnel(proxy, options.host, options.port, (error, socket) => {
        if (error) return done(error);
        done(null, scheme === "http" ? socket : connect.call(this, { ...options, socket }));
      });
    };
  }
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

if (process.env.https_proxy && !process.allowedNodeEnvironmentFlags.has("--use-env-proxy")) {
  const proxy = new URL(process.env.https_proxy);
  routeAgents(proxy);
  if (globalThis.fetch) routeFetch(proxy);
}
