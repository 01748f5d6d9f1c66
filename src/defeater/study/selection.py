"""A rule that picks latents on discovery items, frozen before any latent is seen."""

from defeater.study.section import Count, Section, Texts


class Selection(Section):
    words: Texts = ()  # the latents whose activity is most concentrated on these words
    count: Count = 1
