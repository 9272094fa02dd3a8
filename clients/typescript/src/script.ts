/** Runs Python code as a script, the way the MCP server does. */

/** A copy of src/frontends/mcp/as_script.py. */
export const AS_SCRIPT = `\
# Runs its arguments, joined, as the script /tmp/main.py. \`python3 -c\` alone would leave it without
# \`__file__\`, source lines in a traceback, and the file that multiprocessing's workers import.
def _run() -> None:
    import sys

    source, path = "".join(sys.argv[1:]).removeprefix("\\ufeff"), "/tmp/main.py"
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
`;
// Whole code points. At four bytes each, a piece stays under the 128 KiB of one argument.
const PIECE = /.{1,30000}/gsu;

export function pythonArgv(code: string): string[] {
  return ["python3", "-c", AS_SCRIPT, ...(code.match(PIECE) ?? [])];
}

/** For code that is too long for argv, and comes as the input `name`. */
export function pythonArgvForInput(name: string): string[] {
  const code = `__import__('pathlib').Path('/workspace/input/${name}').read_bytes().decode()`;
  return ["python3", "-c", `__import__('sys').argv.append(${code})\n${AS_SCRIPT}`];
}
