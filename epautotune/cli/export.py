"""`epautotune export`."""

import argparse

from epautotune.log import logger
from epautotune.results.fit import FORMS, caveats, check_winners, scope, unlike_server
from epautotune.results.format import load_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("result", metavar="RESULT", help="a file written by `epautotune tune`, or SGLang's JSON")
    forms = "sglang: the JSON for --deepep-config; megatron: its flag and variables; python: lines to paste"
    parser.add_argument("--to", required=True, choices=FORMS, help=forms)


def run(args: argparse.Namespace) -> int:
    result = load_result(args.result)
    check_winners(result, args.result)
    for warning in unlike_server(result, args.to):
        logger.warning("%s", warning)
    text = result.exported(args.to)
    logger.info("%s", scope(result))
    for caveat in caveats(result):
        logger.warning("%s", caveat)
    print(text)
    return 0
