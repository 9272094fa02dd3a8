"""Uploads a CSV, analyses it with numpy in a sandbox, and fetches the plot."""

import argparse
from pathlib import Path

from sandbox_supervisor import Client

ANALYSIS = """
import numpy as np
from matplotlib import pyplot

data = np.genfromtxt("/workspace/input/data.csv", delimiter=",", names=True, encoding="utf-8-sig")
x, y = data.dtype.names[:2]
slope, start = np.polyfit(data[x], data[y], 1)
print(f"{len(data)} rows; {y} changes by {slope:.2f} per {x}")

pyplot.plot(data[x], data[y], "o", data[x], start + slope * data[x])
pyplot.xlabel(x)
pyplot.ylabel(y)
pyplot.savefig("plot.png")
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", default=Path(__file__).with_name("sales.csv"))
    parser.add_argument("--output", default="plot.png")
    parser.add_argument("--development", action="store_true")
    options = parser.parse_args()

    with Client(development=options.development) as sandbox:
        sandbox.files.upload(options.csv, "data.csv")
        result = sandbox.python(ANALYSIS, profile="python", inputs=["data.csv"], timeout=240)
        if result.exit_code != 0:
            raise SystemExit(str(result))
        sandbox.files.download(result.artifacts[0], options.output)
        sandbox.delete_run()
    print(f"{result.stdout}saved {options.output}")


if __name__ == "__main__":
    main()
