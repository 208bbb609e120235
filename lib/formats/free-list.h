/*
 * A thread-safe stack of idle objects that are costly to create and serve one thread at a time,
 * such as decompressors. A thread pops one, or creates one if there is none, and pushes it after
 * use.
 */
#pragma once

#include <pthread.h>

/* This must be the first field of each object in the list. */
struct tsm_free_node {
    struct tsm_free_node *next;
};

/* An empty list is all zeros. */
struct tsm_free_list {
    pthread_mutex_t lock;
    struct tsm_free_node *top;
};

/* Returns the object that was pushed last, or NULL if the list is empty. */
static inline void *tsm_free_list_pop(struct tsm_free_list *list)
{
    pthread_mutex_lock(&list->lock);
    struct tsm_free_node *node = list->top;
    if (node)
        list->top = node->next;
    pthread_mutex_unlock(&list->lock);
    return node;
}

static inline void tsm_free_list_push(struct tsm_free_list *list, struct tsm_free_node *node)
{
    pthread_mutex_lock(&list->lock);
    node->next = list->top;
    list->top = node;
    pthread_mutex_unlock(&list->lock);
}
