"""A bundled model's audit on a CPU, against a plain loop and at ten times the items: `python benchmarks/cpu.py`."""

import resource

import workload
from transformers import AutoModelForCausalLM, AutoTokenizer

from vestige.cli.process import tune_process
from vestige.reference import locate

DISTANCE, ITEMS = 512, 32


def main() -> None:
    tune_process()  # As the command does. The plain loop gains from it too.
    model, tokenizer = (loader.from_pretrained(locate("reference")) for loader in (AutoModelForCausalLM, AutoTokenizer))
    workload.audit(model, tokenizer, 2)
    audits = []
    for count in (ITEMS, 10 * ITEMS):
        audits.append(audit := workload.audit(model, tokenizer, count, distances=[DISTANCE]))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        print(f"{count} items: {audit.set_up:.1f} s set-up, {audit.measure:.1f} s measuring, peak {peak:.0f} MiB")
    few, many = (audit.set_up + audit.measure for audit in audits)
    prompts = audits[0].prompts(DISTANCE)[:4]
    plain = (
        workload.timed(lambda: workload.plain_loop(model, prompts))[0]
        / len(prompts)
        * ITEMS
        * len(audits[0].source.arms)
    )
    print(f"plain loop, {len(prompts)} items of one arm scaled: {plain:.0f} s, {plain / few:.1f} times the audit")
    print(f"ten times the items: {many / few:.1f} times the time")


if __name__ == "__main__":
    main()
