"""What the filter leaves out answers as it does for an ordinary user outside."""

from harness import Scenario, bash, exec_argv, host_only, needs, python

ATTEMPTS = """
import ctypes, errno, fcntl, os, socket as s, struct, termios
libc, file, udp = ctypes.CDLL(None, use_errno=True), open("f", "w"), s.socket(type=s.SOCK_DGRAM)
def c(answer):
    if answer < 0: raise OSError(ctypes.get_errno(), "")
for line in open(0):
    try: eval(line); print("ok")
    except OSError as error: print(errno.errorcode[error.errno].replace("ENOTSUP", "EOPNOTSUPP"))
"""
ANSWERS = {
    "os.chown('f', 0, 0)": "EPERM",
    "os.fchown(file.fileno(), -1, 0)": "EPERM",
    "os.chown('f', 1000, -1, dir_fd=os.open('.', 0))": "EPERM",
    "os.lchown('f', os.getuid(), os.getgid())": "ok",
    "os.setuid(0)": "EPERM",
    "os.setegid(65534)": "EPERM",
    "os.setgroups([])": "EPERM",
    "os.seteuid(os.getuid())": "ok",
    "s.sethostname('other')": "EPERM",
    "c(libc.syncfs(file.fileno()))": "ok",
    "c(libc.ntp_gettime(ctypes.create_string_buffer(256)))": "ok",
    "c(libc.adjtimex(ctypes.create_string_buffer(b'\\2', 256)))": "EPERM",
    "s.socket(s.AF_INET, s.SOCK_RAW, 1)": "EPERM",
    "s.socket(s.AF_PACKET, s.SOCK_RAW)": "EPERM",
    "s.socket(s.AF_INET, s.SOCK_DGRAM, 1)": "EACCES",
    "s.socket(s.AF_ALG, s.SOCK_SEQPACKET)": "EAFNOSUPPORT",
    "s.socket(s.AF_INET, s.SOCK_STREAM, 262)": "EPROTONOSUPPORT",
    "s.socket(s.AF_NETLINK, s.SOCK_RAW, 9)": "EPROTONOSUPPORT",
    "s.socketpair(s.AF_INET)": "EOPNOTSUPP",
    "udp.setsockopt(s.SOL_SOCKET, s.SO_REUSEPORT, 1)": "ok",
    "udp.setsockopt(s.SOL_SOCKET, 32, 1 << 20)": "EPERM",  # SO_SNDBUFFORCE
    "udp.setsockopt(s.SOL_SOCKET, 9999, 1)": "ENOPROTOOPT",
    "fcntl.ioctl(file, 0x80081272, bytes(8))": "ENOTTY",  # BLKGETSIZE64
    "fcntl.ioctl(file, 0xC020660B, bytes(32))": "EOPNOTSUPP",  # FS_IOC_FIEMAP
    "fcntl.ioctl(udp, 0x8946, b'lo'.ljust(40, b'\\0'))": "EOPNOTSUPP",  # SIOCETHTOOL
    "fcntl.ioctl(udp, 0x8942, b'lo'.ljust(40, b'\\0'))": "ok",  # SIOCGIFTXQLEN
    "fcntl.ioctl(os.openpty()[1], termios.TIOCEXCL)": "ok",
}


class Refusals(Scenario):
    def test_each_has_an_errno_that_programs_know(self):
        printed = self.run_ok(python(ATTEMPTS, stdin="\n".join(ANSWERS)))["stdout"]
        self.assertEqual(dict(zip(ANSWERS, printed.split(), strict=True)), ANSWERS)

    @host_only
    def test_sync_succeeds(self):
        self.run_ok(bash("sync && sync -f . && sync -d .", allow=["sync"]), stderr="")

    @host_only
    @needs("python3:psutil")
    def test_psutil_reads_the_interfaces(self):
        code = "import psutil; print(psutil.net_if_stats()['lo'].isup)"
        self.run_ok(python(code), stdout="True\n")

    @host_only
    @needs("/usr/bin/ip")
    def test_ip_lists_the_addresses(self):
        result = self.run_ok(exec_argv(["ip", "address"]), stderr="")
        self.assertIn("127.0.0.1/8", result["stdout"])
