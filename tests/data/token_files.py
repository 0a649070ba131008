"""Token files for the tests."""

from libai.data.data_utils import indexed_dataset


def write(prefix, documents, impl="mmap", vocab_size=1000):
    """Each document is a list of sequences."""
    builder = indexed_dataset.make_builder(f"{prefix}.bin", impl, vocab_size)
    for document in documents:
        for sequence in document:
            builder.add_item(sequence)
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def read(prefix):
    data = indexed_dataset.get_indexed_dataset(prefix)
    bounds = data.doc_idx.tolist()
    return [[one.tolist() for one in data[a:b]] for a, b in zip(bounds, bounds[1:], strict=False)]
