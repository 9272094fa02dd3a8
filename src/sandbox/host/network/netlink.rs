//! A blocking netlink socket. It stays in the network namespace of the thread that opened it.

use std::io;

use netlink_packet_core::{NLM_F_DUMP_INTR, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer};
use netlink_sys::Socket;

/// The kernel fills a datagram up to 32 KiB.
const DATAGRAM_MAX_BYTES: usize = 32 << 10;

pub struct Netlink {
    socket: Socket,
    buffer: Vec<u8>,
}

/// What the kernel answered.
#[derive(Default)]
pub struct Answer {
    pub messages: Vec<Vec<u8>>,
    /// A table changed while it was listed, so entries may be missing.
    pub interrupted: bool,
    ended: bool,
    error: Option<io::Error>,
}

impl Netlink {
    pub fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.set_non_blocking(true)?;
        Ok(Self { socket, buffer: Vec::with_capacity(DATAGRAM_MAX_BYTES) })
    }

    /// Sends requests that each ask for an acknowledgement or a dump. The first error among the answers wins.
    ///
    /// The kernel answers within `send`, and continues a dump within `recv`, so an empty queue is the end.
    pub fn exchange(&mut self, requests: &[u8]) -> io::Result<Answer> {
        self.socket.send(requests, 0)?;
        let mut answer = Answer::default();
        loop {
            self.buffer.clear();
            match self.socket.recv(&mut self.buffer, 0) {
                Ok(_) => answer.add(&self.buffer)?,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        match answer.error {
            Some(error) => Err(error),
            None if answer.ended => Ok(answer),
            None => Err(io::Error::other("the kernel did not acknowledge a netlink request")),
        }
    }
}

impl Answer {
    fn add(&mut self, mut datagram: &[u8]) -> io::Result<()> {
        while !datagram.is_empty() {
            let message = NetlinkBuffer::new_checked(datagram).map_err(io::Error::other)?;
            let length = message.length() as usize;
            self.interrupted |= message.flags() & NLM_F_DUMP_INTR != 0;
            if [NLMSG_ERROR, NLMSG_DONE].contains(&message.message_type()) {
                self.ended = true;
                let code = message.payload().first_chunk().map_or(0, |bytes| i32::from_ne_bytes(*bytes));
                if code < 0 {
                    self.error.get_or_insert(io::Error::from_raw_os_error(-code));
                }
            } else {
                self.messages.push(datagram[..length].to_vec());
            }
            datagram = datagram.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
        Ok(())
    }
}
