# Runs its arguments, joined, as the script /tmp/main.py. `python3 -c` alone would leave it without
# `__file__`, source lines in a traceback, and the file that multiprocessing's workers import.
def _run() -> None:
    import sys

    source, path = "".join(sys.argv[1:]).removeprefix("\ufeff"), "/tmp/main.py"
    with open(path, "w", encoding="utf-8") as file:
        file.write(source)
    sys.argv[:], names = [path], globals()
    names["__file__"] = path
    del names["_run"]
    try:
        exec(compile(source, path, "exec"), names)
    except Exception as error:
        trace = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        sys.exit(1)


_run()
