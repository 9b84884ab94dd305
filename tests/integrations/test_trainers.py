"""The callbacks, under the real libraries, give what the same hook gives in a plain loop."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader

from tests.training.tiny import bert, cnn, has_hooks, images, same, sentences, weights
from thinner import Distiller, Hook, Pruner, Run, Sparsifier, ThinnerError, compress
from thinner.core.state import seeded

lightning = pytest.importorskip("lightning")
transformers = pytest.importorskip("transformers")

from thinner.integrations.lightning import LightningHooks  # noqa: E402
from thinner.integrations.transformers import TrainerHooks  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
IMAGES, SENTENCES = images(8), sentences(8)


def without_dropout(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model.train()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.02)


def plain_loop(model, hook, data, task):
    """Four steps of two batches each."""
    optimizer = sgd(model)
    with Run(model, optimizer, [hook], steps=4) as run:
        for index, batch in enumerate(data):
            loss, labels = task(model, batch)
            (run.loss(loss, labels=labels) / 2).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
    return model


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1]), batch[1]


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = without_dropout(cnn(2, seed=1))

    def training_step(self, batch):
        return {"loss": classify(self.net, batch)[0]}

    def validation_step(self, batch):
        self.net(batch[0][:3])

    def configure_optimizers(self):
        optimizer = sgd(self)
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)]


def with_lightning(method, folder, resume=None, module=None, **saving):
    module = module or Classifier()
    hook = method if isinstance(method, Hook) else Distiller(cnn(), IMAGES[0][0], method)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True, **saving
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        accumulate_grad_batches=2,
        val_check_interval=2,
        callbacks=[LightningHooks(hook, model=module.net), saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loaders = [DataLoader(IMAGES[:count], batch_size=None) for count in (4, 1)]
    trainer.fit(module, *loaders, ckpt_path=resume)
    return module


@pytest.mark.parametrize("method", ["vid", "fitnet", "dkd"])
def test_lightning(tmp_path, method):
    module = with_lightning(method, tmp_path)
    expected = plain_loop(Classifier().net, Distiller(cnn(), IMAGES[0][0], method), IMAGES[:4] * 2, classify)
    assert_close(weights(module.net), weights(expected))
    assert not has_hooks(module) and "training_step" not in vars(module)


def test_lightning_resumes_with_the_adapters(tmp_path):
    straight = with_lightning("vid", tmp_path)
    assert same(with_lightning("vid", tmp_path, resume=tmp_path / "epoch=0.ckpt"), weights(straight))


class Interrupted(Classifier):
    def on_train_batch_start(self, batch, index):
        if self.global_step == 3:
            self.last = weights(self)
            raise ZeroDivisionError


@pytest.mark.parametrize("method", ["vid", "sss"])
def test_lightning_resumes_from_what_it_saved_on_an_exception(tmp_path, method):
    def hook():
        made = thinning(method, IMAGES) if method == "sss" else Distiller(cnn(), IMAGES[0][0], method)
        made.steps, setup = [], made.setup

        def watching(run):
            setup(run)
            run.optimizer.register_step_pre_hook(lambda *_: made.steps.append(run.step))

        made.setup = watching
        return made

    with pytest.raises(ZeroDivisionError):
        with_lightning(hook(), tmp_path, module=(module := Interrupted()), save_on_exception=True)
    assert not has_hooks(module)
    saved = torch.load(tmp_path / "epoch=1.ckpt")
    assert saved["callbacks"]["LightningHooks"]["step"] == 3
    assert_close(dict(saved["state_dict"]), module.last)
    resumed = with_lightning(again := hook(), tmp_path, resume=tmp_path / "epoch=1.ckpt")
    assert again.steps[0] == 3 and not has_hooks(resumed)


def test_lightning_saves_the_hooks_after_the_run_too(tmp_path):
    with_lightning("vid", tmp_path).trainer.save_checkpoint(tmp_path / "end.ckpt")
    assert torch.load(tmp_path / "end.ckpt")["callbacks"]["LightningHooks"]["step"] == 4


def text_student():
    model = without_dropout(bert(8, 1, seed=1))
    model.config.problem_type = "single_label_classification"
    return model


def with_trainer(method, folder, resume=None, data=SENTENCES, model=None, **settings):
    model = text_student() if model is None else model
    hook = Distiller(bert(), data[0], method) if isinstance(method, str) else method
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=4,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        max_grad_norm=0,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        eval_strategy="steps" if "labels" in data[0] else "no",
        eval_steps=1,
        save_steps=2,
        remove_unused_columns=False,
        disable_tqdm=True,
        report_to=[],
        **settings,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=data[:1],
        data_collator=lambda batches: dict(batches[0]),
        optimizers=(sgd(model), None),
        callbacks=[TrainerHooks(hook)] if hook else [],
    )
    trainer.train(resume)
    return model


@pytest.mark.parametrize(("method", "labelled"), [("vid", True), ("dkd", True), ("fitnet", False)])
def test_transformers_trainer(tmp_path, method, labelled):
    data = [{key: t for key, t in batch.items() if labelled or key != "labels"} for batch in SENTENCES]
    model = with_trainer(method, tmp_path, data=data)
    hook = Distiller(bert(), data[0], method)
    expected = plain_loop(text_student(), hook, data, lambda model, batch: (model(**batch).loss, None))
    assert_close(weights(model), weights(expected))
    assert not has_hooks(model) and not same(model, weights(text_student()))


def test_transformers_trainer_resumes_with_the_adapters(tmp_path):
    straight = with_trainer("vid", tmp_path)
    assert same(with_trainer("vid", tmp_path, resume=str(tmp_path / "checkpoint-2")), weights(straight))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_an_idle_hook_leaves_a_causal_models_training_as_it_is(tmp_path, kind):
    def trained(hook):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        with seeded(0):
            config = transformers.AutoConfig.for_model(kind, vocab_size=30, **sizes)
            model = without_dropout(transformers.AutoModelForCausalLM.from_config(config))
        data = [b | {"labels": b["input_ids"].where(b["attention_mask"].bool(), -100)} for b in SENTENCES]
        return weights(with_trainer(hook, tmp_path, data=data, model=model))

    assert_close(trained(Hook()), trained(None), rtol=1e-5, atol=1e-7)


def test_a_trainer_that_ignores_the_models_loss_is_refused(tmp_path):
    with pytest.raises(ThinnerError, match="would have no effect"):
        with_trainer("kd", tmp_path, label_smoothing_factor=0.1)


def thinning(method, data):
    example = data[0] if isinstance(data[0], dict) else data[0][0]
    if method == "sss":
        return Pruner(example, method, macs=0.8)
    return Sparsifier(example, 0.6, method, data=data[:2])


@pytest.mark.parametrize("method", ["rigl", "dpf", "dsd", "log-uniform", "admm", "sss"])
def test_zeros_and_gates_under_lightning(tmp_path, method):
    straight = with_lightning(thinning(method, IMAGES), tmp_path)
    assert not has_hooks(straight) and any((p == 0).any() for p in straight.parameters())
    if method != "log-uniform":  # whose noise comes from the global generator
        expected = plain_loop(Classifier().net, thinning(method, IMAGES), IMAGES[:4] * 2, classify)
        assert_close(weights(straight.net), weights(expected))
        resumed = with_lightning(thinning(method, IMAGES), tmp_path, resume=tmp_path / "epoch=0.ckpt")
        assert same(resumed, weights(straight))


@pytest.mark.parametrize("method", ["rigl", "admm", "sss"])
def test_zeros_and_gates_under_the_transformers_trainer(tmp_path, method):
    straight = with_trainer(thinning(method, SENTENCES), tmp_path)
    hook = thinning(method, SENTENCES)
    expected = plain_loop(text_student(), hook, SENTENCES, lambda model, batch: (model(**batch).loss, None))
    assert_close(weights(straight), weights(expected))
    assert not has_hooks(straight) and any((p == 0).any() for p in straight.bert.encoder.parameters())
    resumed = with_trainer(thinning(method, SENTENCES), tmp_path, resume=str(tmp_path / "checkpoint-2"))
    assert same(resumed, weights(straight))


def test_layers_are_found_during_and_after_the_trainers_mixed_precision(tmp_path):
    model = with_trainer(thinning("rigl", SENTENCES), tmp_path, bf16=True)
    linear = [m.weight.flatten() for m in model.modules() if isinstance(m, torch.nn.Linear)]
    assert (torch.cat(linear) == 0).float().mean() == pytest.approx(0.6, abs=0.02)
    small = compress(model, SENTENCES, macs=0.7, using="channels").model
    assert "forward" in vars(model) and "forward" not in vars(small)
