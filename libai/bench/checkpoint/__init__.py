"""Times the checkpointer on a model of Llama 3.1 8B's shapes, in the terms of gcsfs's benchmark."""
