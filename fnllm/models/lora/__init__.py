"""LoRA adapters: PEFT's files, pytrees to train, and slots on the device."""
