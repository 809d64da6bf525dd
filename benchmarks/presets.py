"""Check that both of the paper's presets learn. Full runs need a GPU, so this uses small scans and few steps.

python benchmarks/presets.py WORK
"""

import argparse
from pathlib import Path

import monai_pa
from monai_pa.simulation import Scanner

STEP_COUNTS = {"mlp_paus": 3000, "unet_paus": 100}


def main(work_directory: Path) -> None:
    data = monai_pa.simulate(work_directory / "cohort", subjects=5, scanner=Scanner(shape=(64, 32)))
    for name, max_steps in STEP_COUNTS.items():
        for steps in (1, max_steps):
            model = monai_pa.train(name, data, work_directory / f"{name}_{steps}", steps=steps, paper=True)
            scores = monai_pa.evaluate(data, work_directory / f"{name}_{steps}_scores", model=model)
            mean_dice, blood_dice = scores.mean_dice, scores.summary.set_index("class")["dice"]["blood"]
            print(f"{name}, {steps} step(s): mean Dice {mean_dice:.2f}, blood {blood_dice:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    main(parser.parse_args().work)
