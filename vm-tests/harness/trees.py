"""Python for a sandbox: it makes a tree in `.` that is hard to copy, and describes one."""

MAKE = """
import os, socket
os.makedirs("shut/inner"), os.mkdir("empty"), os.mkfifo("fifo")
modes = {"file": 0o640, "program": 0o6755, "shut/inner/secret": 0, b"\\xff\\n": 0o600}
for name, mode in modes.items():
    with open(name, "w") as file:
        file.write(repr(name))
    os.chmod(name, mode)
with open("sparse", "wb") as file:
    file.seek(1 << 39), file.write(b"middle"), file.truncate(1 << 40)
os.link("file", "shut/twin"), os.symlink("/etc/passwd", "link"), os.setxattr("file", "user.a", b"b")
socket.socket(socket.AF_UNIX).bind("socket")
os.utime("link", ns=(1, 2), follow_symlinks=False), os.chmod("shut", 0o500)
"""

DESCRIBE = """
import os, stat
for folder, folders, files in sorted(os.walk(".")):
    for path in sorted(os.path.join(folder, name) for name in folders + files):
        found = os.lstat(path)
        print(ascii(path), oct(found.st_mode), found.st_mtime_ns, found.st_uid == os.getuid())
        if stat.S_ISLNK(found.st_mode):
            print(os.readlink(path))
        elif stat.S_ISREG(found.st_mode):
            print(found.st_nlink, found.st_size, found.st_blocks < 1 << 16)
            if found.st_mode & 0o400:
                with open(path, "rb") as file:
                    file.seek(found.st_size >> 40 << 39)
                    print(file.read(20), [name for name in os.listxattr(path) if "user" in name])
"""
