"""Holds a conversation with pandas in a Python that remembers, and saves the plot that it shows."""

import argparse
from pathlib import Path

from sandbox_supervisor import Client

TURNS = [
    "import pandas as pd\nsales = pd.read_csv('sales.csv')\nsales.shape",
    "sales.head(3)",
    "sales['revenue'].sum()",  # a mistake, which costs nothing that was loaded
    "list(sales.columns)",
    "sales['quarter'] = (sales['month'] - 1) // 3 + 1",
    "quarters = sales.groupby('quarter')['sales'].sum()",
    "print('the best quarter is', quarters.idxmax())",
    "quarters.plot.bar(title='Sales by quarter');",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="plot.png")
    parser.add_argument("--development", action="store_true")
    options = parser.parse_args()

    with Client(development=options.development) as client, client.open() as box:
        box.files.upload(Path(__file__).parents[1] / "data_job/sales.csv")
        for code in TURNS:
            answer = box.python(code)
            print(">>>", code.replace("\n", "\n... "))
            print(answer.stdout, end="")
            if answer.error or answer.value:
                print(answer.error or answer.value)
            if answer.html:
                print(f"[also as HTML, with {answer.html.count('<tr')} rows]")
            for image in answer.images:
                options.output.write_bytes(image)
                print(f"[a figure, saved as {options.output}]")


if __name__ == "__main__":
    main()
