"""Fine-tunes a sentence-transformers model. Its arguments: the model, a folder, a checkpoint."""

import os
import sys

from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator
from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss
from sentence_transformers.sentence_transformer.modules import Dense
from transformers import set_seed

name, folder, *checkpoint = sys.argv[1:]
set_seed(0)
no_dropout = dict(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
model = SentenceTransformer(name, config_kwargs=no_dropout)
model.append(Dense(model.get_embedding_dimension(), 8))

things = ["cat", "dog", "train", "river", "song", "apple"]
pairs = [
    (f"A {a} is here.", f"I saw the old {b} today.", float(a == b)) for a in things for b in things
]
first, second, scores = map(list, zip(*pairs, strict=True))
args = SentenceTransformerTrainingArguments(
    folder,
    per_device_train_batch_size=6 // int(os.environ.get("WORLD_SIZE", 1)),
    max_steps=4,
    learning_rate=1e-3,
    adam_epsilon=1e-3,
    eval_strategy="steps",
    eval_steps=2,
    save_steps=2,
    report_to=[],
    disable_tqdm=True,
)
trainer = SentenceTransformerTrainer(
    model,
    args,
    Dataset.from_dict({"first": first, "second": second, "score": scores}),
    loss=CosineSimilarityLoss(model),
    evaluator=EmbeddingSimilarityEvaluator(first[:7], second[:7], scores[:7]),
)
trainer.train(*checkpoint)
model.save_pretrained(f"{folder}/final")
