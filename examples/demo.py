"""A small semantic search with all-MiniLM-L6-v2: `python examples/demo.py ["your own question" ...]`."""

import sys

import jax

import jax_ops

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PASSAGES = [
    "Water the fern twice a week and keep it out of direct sun.",
    "A flat tyre is mended by finding the hole, roughening the rubber and pressing on a patch.",
    "Sourdough needs a long, cool rise before it goes into a very hot oven.",
    "The last tram leaves the harbour at ten past midnight.",
    "Octopuses have three hearts, and their blood is blue.",
    "Paying off the card with the highest interest first saves the most money.",
    "Tune the lowest string to E, then match each of the others to its neighbour.",
    "Tides are caused by the pull of the Moon and, less so, of the Sun.",
]
QUESTIONS = [
    "How do I fix a puncture on my bike?",
    "Why does the sea rise and fall?",
    "What is the best way out of debt?",
]


def main(questions: list[str]) -> None:
    try:
        model = jax_ops.load(MODEL)
    except ValueError as error:
        sys.exit(str(error))
    device = jax.local_devices()[0]
    where = "the CPU" if device.platform == "cpu" else f"the GPU ({device.device_kind})"
    print(f"{MODEL} runs on {where}, in {model.describe()['dtype']}.")

    # The model normalises its embeddings, so their products are cosines.
    similarities = model.embed(questions) @ model.embed(PASSAGES).T
    for question, scores in zip(questions, similarities, strict=True):
        print(f"\n{question}")
        for best in scores.argsort()[::-1][:2]:
            print(f"  {scores[best]:5.2f}  {PASSAGES[best]}")


if __name__ == "__main__":
    main(sys.argv[1:] or QUESTIONS)
