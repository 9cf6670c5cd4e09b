"""This is the whole network as formulas under autograd, to which both back ends are held.

Of distlm it takes only what is arbitrary: the random draws, the hashes of spellings and the tree's classes.
Weights go by their stored names, with the output rows in order of word id.
"""

from functools import cached_property

import numpy as np
import torch
from torch.nn.functional import linear, pad, rms_norm

from distlm import randomness
from distlm.model.features.spelling import hashed_ngrams
from distlm.model.softmax import RowOrder
from distlm.model.softmax.sampled import Proposal
from distlm.model.softmax.tree import ClassOrder


class Oracle:
    def __init__(self, config, counts, words, weights, anchor=0.0):
        """Weight decay pulls the word features towards `anchor`."""
        self.config, self.counts, self.words, self.anchor = config, counts, words, anchor
        self.pending = {}
        self.weights = {
            name: weight.detach().double().clone().requires_grad_() for name, weight in weights.items()
        }

    def train(self, examples, step, lr, shrink):
        """Take a step of plain gradient descent, and return the examples' loss."""
        config, table = self.config, "output" if self.config.model.tied else "features"
        losses, normalisers = self._losses(examples, step)
        objective = (
            losses + config.softmax.normalizer_penalty * normalisers**2
        ).sum() / config.train.batch_size
        gradients = torch.autograd.grad(objective, list(self.weights.values()))
        for (name, weight), gradient in zip(self.weights.items(), gradients, strict=True):
            if name == table and config.train.freeze_features:
                continue
            is_dense = name.startswith("hidden") or name == "classes"
            if config.train.late_rows and not is_dense and (name, config.softmax.name) != ("output", "exact"):
                self.pending[name], gradient = gradient, self.pending.get(name, 0)
            value, anchor = weight.detach(), self.anchor if name == table else 0
            decayed = value[:, :-1] if name in ("output", "classes") else value
            if value.ndim == 2:
                decayed.copy_(anchor + shrink * (decayed - anchor))
            value -= lr * gradient
            if config.model.nonnegative and name in (table, "start", "spelling"):
                decayed.clamp_(min=0)
        return losses.sum().item()

    def validate(self, examples):
        return self._losses(examples, None)[0].sum().item()

    def _losses(self, examples, step):
        """Return the losses and the log normalisers. Validation has no step, no dropout and no samples."""
        states, targets = self._states(examples.contexts, step), torch.from_numpy(examples.targets)
        everyone, softmax = range(len(targets)), self.config.softmax.name

        def logits(name):
            return linear(states, self.weights[name][:, :-1], self.weights[name][:, -1])

        if softmax == "tree":
            order = ClassOrder(len(self.counts))
            classes = torch.from_numpy(order.classes_of(order.rows_of(np.arange(order.size))))
            within = logits("output").masked_fill(classes != classes[targets, None], -torch.inf)
            of_class = logits("classes").log_softmax(1)[everyone, classes[targets]]
            return -of_class - within.log_softmax(1)[everyone, targets], logits("classes").logsumexp(1)
        terms = self._sampled_terms(examples, step).log() if softmax == "sampled" and step else 0
        normalisers = (logits("output") + terms).logsumexp(1)
        return normalisers - logits("output")[everyone, targets], normalisers

    def _sampled_terms(self, examples, step):
        """Return each word's weight in each example's normaliser."""
        softmax, size = self.config.softmax, len(self.counts)
        words = RowOrder(size).words_of(range(size))
        proposal, terms = Proposal(self.counts[words]), np.zeros((examples.size, size))
        for block, first in enumerate(range(0, examples.size, softmax.block or examples.size)):
            rows, weights = proposal.draw((self.config.seed, step), softmax.samples, block)
            terms[first:] = 0
            terms[first:, words[rows]] = weights
        mass = (self.counts + 1) ** 0.6
        rare = set(np.flatnonzero(softmax.samples * mass / mass.sum() < 1))
        for own, context, target in zip(terms, *examples, strict=True):
            own[[target, *rare.intersection(context[: softmax.context_words])]] = 1
        return torch.from_numpy(terms)

    def _states(self, contexts, step):
        model, features = self.config.model, self._features()
        if model.encoder in ("long", "deep"):
            x = torch.stack([self._window_and_averages(features, list(context)) for context in contexts])
            a = self._dropout("a", self._hidden(self._dropout("x", x.flatten(1), step), contexts, step), step)
            shared = (self._layer("shares", a)[:, :, None] * x[:, model.window :]).sum(1)
            return self._dropout("state", self._layer("projection", a) + shared, step)
        state = x = self._dropout("x", features[contexts].flatten(1), step)
        if model.hidden:
            a = self._dropout("a", self._hidden(x, contexts, step), step)
            state = torch.cat([a, x], 1) if model.direct else a
        return self._layer("projection", state) if model.tied and state.shape[1] != model.features else state

    def _features(self):
        """Return a row for each word, and then one for the start mark."""
        model, weights = self.config.model, self.weights
        features = (
            torch.cat([weights["output"][:, :-1], weights["start"]]) if model.tied else weights["features"]
        )
        if not model.subwords:
            return features
        return features + pad(self._spelling_shares @ weights["spelling"], (0, 0, 2, 1))

    @cached_property
    def _spelling_shares(self):
        """Return the matrix that gives each word the mean of its letter n-grams' rows."""
        buckets = self.config.model.buckets
        rows = [hashed_ngrams([word], buckets)[0] for word in self.words[2:]]
        return torch.from_numpy(np.stack([np.bincount(each, minlength=buckets) / len(each) for each in rows]))

    def _window_and_averages(self, features, context):
        whole = context.copy()
        while len(context) > 1 and context[-1] == context[-2] == len(self.counts):
            context.pop()
        words, ages = features[context], torch.arange(len(context))
        scores = self._layer("word_gates", words) - self.weights["hidden.log_rates"].exp() * ages[:, None]
        window = words[torch.arange(self.config.model.window).clamp(max=len(context) - 1)]
        followers = words.new_zeros(self.config.model.induction, words.shape[1])
        for length in range(1, len(followers) + 1):
            if earlier := [at for at in range(1, len(whole)) if whole[at : at + length] == whole[:length]]:
                followers[length - 1] = features[whole[earlier[0] - 1]]
        return torch.cat([window, followers, 3 * scores.softmax(0).T @ words])

    def _ngrams(self, context):
        """Return the rows of the last two words and of the last three."""
        value, rows = 0, []
        for word in context[:3].tolist():
            value = (value + word + 1) * 0x9E3779B97F4A7C15 % 2**64
            rows.append((value >> 32) * self.config.model.ngram_rows >> 32)
        return rows[1:]

    def _hidden(self, x, contexts, step):
        a = self._layer("layer", x)
        if self.config.model.ngram_rows:
            a = a + self.weights["ngrams"][torch.tensor(list(map(self._ngrams, contexts)))].sum(1)
        if self.config.model.encoder == "deep":
            for number in range(self.config.model.layers - 1):
                inner = self._layer(f"ups.{number}", rms_norm(a, a.shape[1:], eps=1e-6)).relu() ** 2
                a = a + self._dropout(f"block {number}", self._layer(f"downs.{number}", inner), step)
            return rms_norm(a, a.shape[1:], eps=1e-6)
        a = a.tanh()
        for number in range(self.config.model.layers - 1):
            gate = (self._layer(f"gates.{number}", a) - 1).sigmoid()
            a = gate * self._layer(f"transforms.{number}", a).tanh() + (1 - gate) * a
        return a

    def _layer(self, name, x):
        return linear(x, self.weights[f"hidden.{name}.weight"], self.weights.get(f"hidden.{name}.bias"))

    def _dropout(self, name, x, step):
        if not step:
            return x
        rate = round(self.config.model.dropout * 2**16) / 2**16
        draws = randomness.bits(
            (self.config.seed, "dropout", step, name), range(len(x)), x.shape[1], np.uint16
        )
        return x * torch.from_numpy(draws / 2**16 >= rate) / (1 - rate)
