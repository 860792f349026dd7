"""Hugging Face's Trainer, with evaluation, a checkpoint and a resume."""

import torch
import witness
from transformers import ResNetConfig, ResNetForImageClassification, Trainer, TrainingArguments

torch.manual_seed(0)
config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=2, layer_type="basic")
data = [{"pixel_values": torch.randn(3, 32, 32) + index, "labels": index % 2} for index in range(8)]
witness.watch(lambda pixel_values, **_: pixel_values)

for epochs in 1, 2:
    arguments = TrainingArguments(
        "run",
        use_cpu=True,
        num_train_epochs=epochs,
        per_device_train_batch_size=2,
        eval_strategy="epoch",
        save_strategy="epoch",
        report_to="none",
        disable_tqdm=True,
    )
    model = ResNetForImageClassification(config)
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    trainer.train(resume_from_checkpoint=epochs == 2)
    trainer.accelerator.wait_for_everyone()

assert model.resnet.embedder.embedder.normalization.num_batches_tracked == 4
images = torch.randn(2, 3, 32, 32)
loaded = ResNetForImageClassification.from_pretrained("run/checkpoint-4")
torch.testing.assert_close(loaded(images).logits, model.eval()(images).logits)
