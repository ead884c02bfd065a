"""What ten times the context adds to held memory with a vocabulary of 128,000, beside what its logits would take."""

from common import deep_store, peak_held_gib, print_machine, print_row

from fsdpqlora.testing import flags, scratch, use_scratch_home

VOCABULARY, CONTEXTS = 128_000, (200, 2000)

if __name__ == "__main__":
    use_scratch_home()
    print_machine()
    store = deep_store("135m", 2, VOCABULARY)
    options = flags(
        dataset="dummy", batch_size=1, max_steps=1, world_size=1, lora_rank=8, use_gradient_checkpointing=True
    )
    held = [peak_held_gib("train", store, *options, *flags(context_length=n, output_dir=scratch())) for n in CONTEXTS]
    logits = 4 * VOCABULARY * (CONTEXTS[1] - CONTEXTS[0]) / 2**30
    print_row(
        *(f"held GiB at {n}" for n in CONTEXTS),
        "added",
        "one float32 copy of the logits",
        "with their softmax and gradient",
    )
    print_row(*held, f"{held[1] - held[0]:.3f}", logits, 3 * logits)
